"""How far a fit moves when a column is shuffled, and what that says of a row that is unlike the training rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.estimators.encoder import Features
from laplacebnn.estimators.scales import Scale

#: The rows on which a column's effect is measured.
SHUFFLED_ROWS = 128


class Effects(NamedTuple):
    """The mean squared change that shuffling each column makes.

    Attributes
    ----------
    on_mean : Tensor [columns]
        In the mean of the fitted targets, which for classes is their probabilities.
    on_outputs : Tensor [columns, C]
        In each output, plus the change in the standard deviation of its noise.
    """

    on_mean: Tensor
    on_outputs: Tensor


@torch.no_grad()
def shuffle_effects(
    inputs: Tensor,
    first_layer: Tensor,
    weights: Tensor,
    rest: Callable[[Tensor], Tensor],
    owners: Tensor,
    columns: int,
    scale: Scale,
) -> Effects:
    """Return the effects of the columns on a network, without running its first layer again for each.

    Parameters
    ----------
    inputs : Tensor [..., n, I]
        The inputs of the first layer, each of which depends on one column, its entry of `owners`.
    first_layer, weights : Tensor [..., n, H] and [..., I, H]
        The first layer's outputs and weights.
    rest : callable
        Maps the first layer's outputs to C outputs [n, C], which C standard deviations may follow.
    """
    shifts = range(1, min(inputs.shape[-2], 5))  # each row takes the values of up to four others
    changes = torch.cat([inputs.roll(shift, -2) - inputs for shift in shifts], -2)
    first_layer = torch.cat([first_layer] * len(shifts), -2)
    unchanged = rest(first_layer)
    by_column = []
    for column in range(columns):
        own = (owners == column).nonzero()[:, 0]
        by_column.append(changes_in(rest(first_layer + changes[..., own] @ weights[..., own, :]), unchanged, scale))
    return Effects(*(torch.stack(part).double() for part in zip(*by_column)))


def changes_in(output: Tensor, unchanged: Tensor, scale: Scale) -> tuple[Tensor, Tensor]:
    """Return one column's entries of `Effects`, given the outputs with that column shuffled and as it is."""
    means = [scale.mean(own[:, : scale.outputs]) for own in (output, unchanged)]
    return (means[0] - means[1]).square().mean(), (output - unchanged).square().mean(0).view(-1, scale.outputs).sum(0)


def novelty(features: Features, owners: Tensor, ranges: tuple[Tensor, Tensor] | None) -> Tensor:
    """Return how new each cell [n, columns] is, in units of its column's effect on the outputs.

    An unknown value counts as 1, and a number beyond the training `ranges` as its distance from them. These are the
    inputs of a skip connection that is 0 on every training row, so that its weights keep their prior.
    """
    squares = features.unknown.double()
    if ranges is not None:
        excess = features.x - features.x.clamp(*ranges)
        squares = squares.index_add(1, owners, excess.clamp(-1e50, 1e50).square())
    return squares.sqrt()
