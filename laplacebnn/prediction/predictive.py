"""The one kind of prediction that every method returns."""

import numbers
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import batch_rows, check_memory
from laplacebnn.core.posterior import Immutable
from laplacebnn.core.runtime import differentiable, progress_bar, seeded
from laplacebnn.data.inputs import as_tensor, check_finite
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.prediction.forecast import Forecast


class Chunk(NamedTuple):
    """Some rows' forecast: kept, or computed anew from their inputs where it is far larger than they are."""

    rows: int
    forecast: Callable[[], Forecast]


class Predictive(Immutable):
    """The distribution of the targets at N inputs: a mixture over the network's outputs, and the likelihood.

    Every value is computed on first use, and is detached unless x required grad. For a table each is
    [N, C]. In general `output_*` have the shape of the network's output, and the rest that of the targets.
    For classes, the target is taken as one-hot: `mean` is `probs`, and `variance` is p (1 - p).
    """

    def __init__(self, likelihood: Likelihood, chunks: Sequence[Chunk], example: Tensor, progress: bool) -> None:
        self._likelihood, self._chunks, self._example, self._progress = likelihood, chunks, example, progress
        self._rows = sum(chunk.rows for chunk in chunks)

    def __len__(self) -> int:
        return self._rows

    @differentiable()
    def _ask(self, question: str, *arguments: Any, y: Tensor | None = None, copies: int = 1) -> Tensor:
        answers, done = [], 0
        with progress_bar("Predicting", self._progress, total=self._rows, unit=" rows") as bar:
            for chunk in self._chunks:
                forecast = chunk.forecast()
                step = batch_rows(forecast.floats(question) + copies * self._example.numel(), self._example.device)
                for start in range(0, forecast.rows, step):
                    part = forecast.take(slice(start, start + step))
                    if y is not None:
                        arguments = (y[done : done + part.rows],)
                        self._likelihood.check_shapes(part.centre[0], arguments[0])
                    answer = getattr(part, question)(*arguments)
                    answers.append(answer.to(self._example.dtype) if answer.is_floating_point() else answer)
                    done += part.rows
                    bar.update(part.rows)
        if len({answer.shape[1:] for answer in answers}) > 1:
            raise ValueError("The batches' outputs differ in shape. Pad them alike, or predict each on its own.")
        return torch.cat(answers)

    def _as_given(self, values: Tensor) -> Tensor:
        """With the classes back on the axis where the network put them."""
        class_dim = getattr(self._likelihood, "class_dim", None)
        return values if class_dim is None or values.ndim < 3 else values.movedim(-1, class_dim)

    @cached_property
    def output_mean(self) -> Tensor:
        """The mean of the network's output: for classes, of the logits."""
        return self._as_given(self._ask("output_mean"))

    @cached_property
    def output_variance(self) -> Tensor:
        """The variance of the network's output: g'A^-1 g for a Laplace posterior."""
        return self._as_given(self._ask("output_variance"))

    @cached_property
    def mean(self) -> Tensor:
        """The mean of a new target."""
        return self._as_given(self._ask("mean"))

    @cached_property
    def probs(self) -> Tensor:
        """Class probabilities. For `Bernoulli`, P(y = 1)."""
        return self._as_given(self._ask("probs"))

    @cached_property
    def _parts(self) -> Tensor:
        return self._ask("parts")

    @cached_property
    def epistemic_variance(self) -> Tensor:
        """The part of the variance that more data would remove."""
        return self._as_given(self._parts[..., 0].clone())

    @cached_property
    def aleatoric_variance(self) -> Tensor:
        """The noise: 1/beta for a Gaussian likelihood."""
        return self._as_given(self._parts[..., 1].clone())

    @cached_property
    def variance(self) -> Tensor:
        """The variance of a new target, noise included (PRML 5.173)."""
        return self._as_given(self._parts.sum(-1))

    @cached_property
    def std(self) -> Tensor:
        """The square root of `variance`."""
        return self._as_given(self._parts.sum(-1).sqrt())

    def targets(self, y: Any) -> Tensor:
        """`y`, checked, in the shape of `mean`, or as class indices."""
        y = as_tensor(y, "y").to(self._example.device)
        if len(y) != self._rows:
            raise ValueError(f"y has {len(y)} rows, but the prediction is for {self._rows}.")
        check_finite(y, "y")
        return self._likelihood.targets(y, self._example)

    def log_prob(self, y: Any) -> Tensor:
        """ln p(y | x) of each row, joint over its outputs, [N]."""
        return self._ask("log_prob", y=self.targets(y))

    def quantile(self, q: Any) -> Tensor:
        """Each target's quantile; for classes, that of each probability. Several levels add a first axis."""
        q = q.tolist() if hasattr(q, "tolist") else q
        if isinstance(q, Sequence) and not isinstance(q, str):
            return torch.stack([self.quantile(level) for level in q])
        _check_level("q", q)
        with seeded(0, self._example.device):
            return self._as_given(self._ask("quantile", float(q)))

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval with this probability."""
        _check_level("level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw targets [n, N, ...], each row on its own. Classes come as labels."""
        check_count("n", n)
        needed = 16 * n * self._rows * self._example.numel()
        check_memory(needed, self._example.device, f"{n:,} samples of {self._rows:,} rows", "Draw fewer.")
        with seeded(seed, self._example.device):
            return self._ask("sample", n, copies=4 * n).transpose(0, 1)

    def entropy(self) -> Tensor:
        """The entropy of each row's targets in nats, [N]. Several labels in a row add up."""
        with seeded(0, self._example.device):
            return self._ask("entropy")

    def mutual_information(self) -> Tensor:
        """What each row's targets would tell about the weights, in nats, [N]."""
        with seeded(0, self._example.device):
            return self._ask("mutual_information")

    def __repr__(self) -> str:
        shape = (self._rows, *self._as_given(self._example).shape[1:])
        return f"Predictive({type(self._likelihood).__name__} likelihood, outputs of shape {shape})"


def _check_level(name: str, level: Any) -> None:
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"{name} must be a probability strictly between 0 and 1, such as 0.95, not {level!r}.")
