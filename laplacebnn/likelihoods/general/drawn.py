"""The terms of a batch at S draws of the network's outputs, each with its own draw of the likelihood's parameters."""

from collections.abc import Callable

import torch
from torch import Tensor

from laplacebnn.core.checks import differ, fixed_noise
from laplacebnn.core.errors import ignore_warning
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates
from laplacebnn.likelihoods.general.terms import Terms, terms_of


class DrawnTerms:
    """Methods of `Terms` for outputs [S, n, ...], at points [S, k] of the `coordinates`.

    All draws go through one likelihood whose parameters are tensors, with a value for each row. One that takes only
    plain numbers, as an example shows, is called for each draw in turn.
    """

    def __init__(self, coordinates: LikelihoodCoordinates, example_output: Tensor, example_y: Targets) -> None:
        self._coordinates = coordinates
        self.broadcasts = False
        points = coordinates.start + 0.3 * fixed_noise(coordinates.start, 3, len(coordinates.start))
        example = (example_output.detach().expand(3, *example_output.shape), example_y, points)
        expected = [self.log_prob(*example), self.score(*example)]
        self.broadcasts = True
        try:
            found = [self.log_prob(*example), self.score(*example)]
            self.broadcasts = not any(map(differ, expected, found))
        except Exception:  # a user's likelihood may refuse a tensor in any way
            self.broadcasts = False

    def log_prob(self, output: Tensor, y: Targets, points: Tensor) -> Tensor:
        """Return ln p(y | output) [S, n], in float64."""
        return self._apply(lambda terms, rows: terms.log_prob(rows), output, y, points)

    def score(self, output: Tensor, y: Targets, points: Tensor) -> Tensor:
        """Return the gradient of `log_prob` by the output, in its shape and dtype."""
        return self._apply(lambda terms, rows: terms.score(rows), output, y, points).to(output.dtype)

    def _apply(self, method: Callable[[Terms, Tensor], Tensor], output: Tensor, y: Targets, points: Tensor) -> Tensor:
        output = output.double()
        y = y.cast(torch.float64)
        # A path of HMC that has diverged must be rejected, and not refused by the likelihood's own checks.
        points = points.nan_to_num(0).where(self._coordinates.are_locations, points.nan_to_num(0).clamp(-30, 200))
        if not self.broadcasts:
            each = (terms_of(self._coordinates.at(point), y) for point in points)
            return torch.stack(list(map(method, each, output)))
        by_row = points.repeat_interleave(len(y), 0).view(-1, *[1] * (output.ndim - 3), points.shape[1])
        with ignore_warning("To copy construct from a tensor"):
            result = method(terms_of(self._coordinates.by_row(by_row), y.repeated(len(output))), output.flatten(0, 1))
        return result.unflatten(0, output.shape[:2])
