"""The one kind of prediction that every method returns."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.buffers import BlockStore, concatenate
from laplacebnn.core.errors import check_count, check_level
from laplacebnn.core.memory import batch_rows, check_memory
from laplacebnn.core.posterior import Immutable
from laplacebnn.core.random import redirected_if_foreign, seeded
from laplacebnn.core.runtime import differentiable_on, progress_bar
from laplacebnn.core.saving.serialize import State, Stateful, UserCode
from laplacebnn.data.inputs import Inputs, as_tensor, byte_size, count_rows, map_inputs, tensors_of
from laplacebnn.data.target_options import refuse
from laplacebnn.data.targets import Targets, as_targets
from laplacebnn.likelihoods.base import Likelihood, match_axes
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.likelihoods.general.reading import check_has_noise, check_shapes, read_targets
from laplacebnn.likelihoods.general.state import likelihood_state, restore_likelihood
from laplacebnn.prediction.input_batches import FEW_ROWS, InputBatches

#: Beyond this many bytes, a batch whose mixture is far larger than its inputs is computed again when it is needed.
KEPT_BYTES = 64 * 2**20


class Chunk(NamedTuple):
    """A batch of a prediction: its number of rows, and a function that gives its mixture."""

    rows: int
    mixture: Callable[[], OutputMixture]

    @classmethod
    def of(cls, mixture: OutputMixture) -> "Chunk":
        return cls(mixture.rows, lambda: mixture)


class CompactBatch(NamedTuple):
    """A batch of a prediction, kept as tensors far smaller than its mixture.

    Attributes
    ----------
    tensors : list of Tensor
        Each has the batch's rows on its first axis.
    expand : callable
        Maps some rows of each of the `tensors` to their mixture.
    step : int
        How many rows to expand at a time.
    """

    tensors: list[Tensor]
    expand: Callable[..., OutputMixture]
    step: int

    def chunks(self, store: BlockStore) -> list[Chunk]:
        """Return the batch as chunks, whose tensors are copies in `store`."""
        parts = zip(*(store.copy(tensor).split(self.step) for tensor in self.tensors))
        return [Chunk(len(tensors[0]), partial(self.expand, *tensors)) for tensors in parts]


class Predictive(Immutable, Stateful):
    """The distribution of the targets at N inputs: a mixture over the network's outputs, and the likelihood.

    Every value is computed on first use, and is detached unless x required grad. For a table each is
    [N, C]. In general `output_*` are shaped like the network's output, and the rest like the targets.
    For classes, the target is taken as one-hot: `mean` is `probs`, and `variance` is p (1 - p).

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, y))
    >>> predictive = post.predictive(x[:5])
    >>> lower, upper = predictive.interval(0.95)
    >>> lower.shape, bool((lower < predictive.mean).all())
    (torch.Size([5, 1]), True)
    """

    kind = "predictive"

    def __init__(
        self,
        likelihood: Likelihood,
        chunks: Sequence[Chunk],
        example: Tensor,
        progress: bool,
        conditions: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.likelihood = likelihood
        #: The trials or the exposure of each target, where they were given.
        self.conditions = dict(conditions or {})
        self._chunks = chunks
        #: The network's output [1, ...] on one row, which gives the shape, dtype and device of the results.
        self.example_output = example
        self._progress = progress
        self._rows = sum(chunk.rows for chunk in chunks)

    def __len__(self) -> int:
        return self._rows

    def mapped(self, function: Callable[[OutputMixture, slice], OutputMixture]) -> "Predictive":
        """Return the prediction whose batches are `function(mixture, rows)`, which may have another likelihood."""

        def apply(chunk: Chunk, start: int) -> OutputMixture:
            return function(chunk.mixture(), slice(start, start + chunk.rows))

        starts = accumulate((chunk.rows for chunk in self._chunks), initial=0)
        chunks = [Chunk(chunk.rows, partial(apply, chunk, start)) for chunk, start in zip(self._chunks, starts)]
        with differentiable_on(self.example_output.device):
            first = chunks[0].mixture()  # any error comes now
        return Predictive(
            first.likelihood, [Chunk.of(first), *chunks[1:]], self.example_output, self._progress, self.conditions
        )

    def given(self, conditions: Mapping[str, Any]) -> "Predictive":
        """Return the prediction for these "trials" or this "exposure", as `Targets` takes them. None is left out."""
        conditions = {name: value for name, value in conditions.items() if value is not None}
        if not conditions:
            return self
        y = Targets(self.example_output.new_zeros(()).expand(self._target_shape), **conditions)
        self.likelihood.given(y[:1])  # refuses an option that the likelihood cannot use
        return Predictive(self.likelihood, self._chunks, self.example_output, self._progress, y.conditions)

    @property
    def _target_shape(self) -> tuple[int, ...]:
        return (len(self), *self.likelihood.target_shape(self.example_output)[1:])

    def evaluate(self, method: str, *arguments: Any, y: Targets | None = None, copies: int = 1) -> Tensor:
        """Call the named method of `OutputMixture` on every batch, and join the results along the rows, [N, ...].

        The method is given `arguments`, or the batch's rows of `y`. Its result is `copies` times an output in size.
        """
        with differentiable_on(self.example_output.device):
            return concatenate(self._results(method, arguments, y, copies), len(self))

    def _results(self, method: str, arguments: tuple[Any, ...], y: Targets | None, copies: int) -> Iterator[Tensor]:
        example = self.example_output
        done = 0
        with self._bar() as bar:
            for chunk in self._chunks:
                mixture = chunk.mixture()
                if y is not None and method == "log_prob_of" and mixture.covariances is None and not done:
                    check_has_noise(self.likelihood, y)  # sampled outputs alone have no density
                step = 1 if chunk.rows == 1 else self._step(mixture, method, copies)
                for start in range(0, chunk.rows, step):
                    part = mixture if chunk.rows <= step else mixture.take(slice(start, start + step))
                    rows = slice(done, done + part.rows)
                    if self.conditions:
                        part = copy.copy(part)
                        part.conditions = {name: own[rows] for name, own in self.conditions.items()}
                    if y is not None:
                        arguments = (y[rows],)
                        check_shapes(self.likelihood, part.means[0], arguments[0].values)
                    with redirected_if_foreign(part):
                        result = getattr(part, method)(*arguments)
                    yield result.to(example.dtype) if result.is_floating_point() else result
                    done += part.rows
                    bar.update(part.rows)
                del mixture, part  # so that two batches are never in memory together

    def _bar(self) -> Any:
        return progress_bar("Predicting", self._progress and len(self) > FEW_ROWS, total=len(self), unit=" rows")

    def _step(self, mixture: OutputMixture, method: str, copies: int) -> int:
        """Return how many rows the named method may take at a time."""
        if method == "quantiles":
            row_numel = copies * mixture.row_numel("quantile")
        else:
            row_numel = mixture.row_numel("log_prob" if method == "log_prob_of" else method)
        return batch_rows(row_numel + copies * self.example_output.numel(), self.example_output.device)

    def shares(self) -> list[tuple[float, Iterator[OutputMixture]]]:
        """Return the weight of each part that has one likelihood, with its mixtures batch by batch."""
        return [(1.0, (chunk.mixture() for chunk in self._chunks))]

    def _in_network_shape(self, values: Tensor) -> Tensor:
        """Move the classes back to the axis where the network put them."""
        if self.likelihood.class_dim is None or values.ndim < 3:
            return values
        return values.movedim(-1, self.likelihood.class_dim)

    @cached_property
    def output_mean(self) -> Tensor:
        """E[f], the mean of the network's output f: for classes, of the logits. It is y(x, w_MAP) under Laplace."""
        return self._in_network_shape(self.evaluate("output_mean"))

    @cached_property
    def output_variance(self) -> Tensor:
        """Var[f], the variance of each of the network's outputs f. It is g'A^-1 g under Laplace."""
        return self._in_network_shape(self.evaluate("output_variance"))

    @cached_property
    def mean(self) -> Tensor:
        """E[y | x], the mean of a new target, in the shape of the targets."""
        return self._in_network_shape(self.evaluate("mean"))

    @cached_property
    def probs(self) -> Tensor:
        """The probability [N, classes] of each class, averaged over the weights. For `Bernoulli`, P(y = 1) [N, C]."""
        return self._in_network_shape(self.evaluate("probs"))

    @cached_property
    def _variance_components(self) -> Tensor:
        return self.evaluate("variance_components")

    @cached_property
    def epistemic_variance(self) -> Tensor:
        """Var[E[y | w]] over the weights w: the part of `variance` that more data would remove."""
        return self._in_network_shape(self._variance_components[..., 0].clone())

    @cached_property
    def aleatoric_variance(self) -> Tensor:
        """E[Var[y | w]] over the weights w: the noise, which is 1/beta for a Gaussian likelihood."""
        return self._in_network_shape(self._variance_components[..., 1].clone())

    @cached_property
    def variance(self) -> Tensor:
        """Var[y | x] of a new target: `epistemic_variance` plus `aleatoric_variance` (PRML 5.173)."""
        return self._in_network_shape(self._variance_components.sum(-1))

    @cached_property
    def std(self) -> Tensor:
        """The square root of `variance`."""
        return self._in_network_shape(self._variance_components.sum(-1).sqrt())

    def read_targets(self, y: Any) -> Targets:
        """Check the user's `y` against these rows, and return it in the shape and dtype that the likelihood takes."""
        y = Targets.unchecked(y) if isinstance(y, Tensor) and y.requires_grad else as_targets(y)
        if len(y) != len(self):
            raise ValueError(f"y has {len(y)} rows, but the prediction is for {len(self)}.")
        return read_targets(self.likelihood, self._with_conditions(y), self.example_output)

    def _with_conditions(self, y: Targets) -> Targets:
        """Return the targets with the prediction's trials or exposure, unless they have their own."""
        return y.with_values(y.values, **(self.conditions | y.options))

    def _as_values(self, y: Any) -> Targets:
        """Return any numbers, inside the support or not, in the shape of the targets. One number serves every row."""
        if np.isscalar(y) or getattr(y, "ndim", 1) == 0:
            y = as_tensor([y], "y").expand(self._target_shape)
        y = as_targets(y).map(
            lambda tensor: match_axes(tensor.to(self.example_output.device), torch.Size(self._target_shape))
        )
        if y.shape != self._target_shape:
            raise ValueError(f"y has shape {tuple(y.shape)}, but the prediction is for {self._target_shape}.")
        refuse(y.values.isnan() & (y.entry_weights > 0), "y is NaN at {}. Give a number.")
        self.likelihood.given(y[:1])
        return self._with_conditions(y.with_values(y.values.double()))

    def log_prob(self, y: Any) -> Tensor:
        """Return ln p(y | x) of each row, joint over its outputs.

        Parameters
        ----------
        y : tensor, array, data frame or Targets
            A target for each of the N rows. For `Targets` the noise includes each sigma, a limit is scored by its tail,
            and a value of weight 0 is left out. Other weights do not scale the result, so use them in an average.

        Returns
        -------
        Tensor [N]
        """
        return self.evaluate("log_prob_of", y=self.read_targets(y))

    def cdf(self, y: Any) -> Tensor:
        """Return P(target <= y) of each target on its own. One less this is a survival curve.

        Parameters
        ----------
        y : float, tensor, array, data frame or Targets
            One value for all the N rows, or a target for each. The noise includes any sigma of `Targets`.

        Returns
        -------
        Tensor
            In the shape of `mean`.
        """
        if self.likelihood.is_classification:
            raise ValueError("Classes have no order, and so no cdf. Use probs.")
        with seeded(0, self.example_output.device):
            return self.evaluate("cdf", y=self._as_values(y))

    def quantile(self, q: Any) -> Tensor:
        """Return the value t with P(y <= t) = q for each target. For classes it is a quantile of each probability.

        Parameters
        ----------
        q : float, or a sequence of Q floats
            Between 0 and 1.

        Returns
        -------
        Tensor
            In the shape of `mean`, after a first axis of Q if there are several levels.
        """
        if hasattr(q, "tolist"):
            q = q.tolist()
        is_several = isinstance(q, Sequence) and not isinstance(q, str)
        levels = list(q) if is_several else [q]
        for level in levels:
            check_level("q", level)
        found = self.evaluate("quantiles", tuple(map(float, levels)), copies=len(levels))
        stacked = torch.stack([self._in_network_shape(own) for own in found.unbind(1)])
        return stacked if is_several else stacked[0]

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Return the central interval of each new target, between its quantiles (1 - level) / 2 and (1 + level) / 2.

        Parameters
        ----------
        level : float
            The probability inside the interval.

        Returns
        -------
        lower, upper : Tensor
            Each in the shape of `mean`.
        """
        check_level("level", level)
        lower, upper = self.quantile([(1 - level) / 2, (1 + level) / 2])
        return lower, upper

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw new targets, noise included, each row on its own. For whole functions use `sample_outputs`.

        Parameters
        ----------
        n : int
            The number of draws for each row.
        seed : int, optional
            The same seed gives the same draws. None draws from torch's global generator.

        Returns
        -------
        Tensor [n, N, ...]
            Classes come as labels.
        """
        check_count("n", n)
        needed = 16 * n * len(self) * self.example_output.numel()
        check_memory(needed, self.example_output.device, f"{n:,} samples of {len(self):,} rows", "Draw fewer.")
        with seeded(seed, self.example_output.device):
            return self.evaluate("sample", n, copies=4 * n).transpose(0, 1)

    def entropy(self) -> Tensor:
        """Return H[y | x] = -E[ln p(y | x)] of each row's targets in nats, [N]. Several labels in a row add up."""
        with seeded(0, self.example_output.device):
            return self.evaluate("entropy")

    def mutual_information(self) -> Tensor:
        """Return H[y | x] - E_w[H[y | x, w]] in nats, [N]: what each row's targets would tell about the weights w."""
        with seeded(0, self.example_output.device):
            return self.evaluate("mutual_information")

    def __repr__(self) -> str:
        shape = (len(self), *self._in_network_shape(self.example_output).shape[1:])
        return f"Predictive({type(self.likelihood).__name__} likelihood, outputs of shape {shape})"

    def can_be_saved(self) -> bool:
        return False

    def to_state(self) -> State:
        # A pickle of a view would hold its whole block.
        mixtures = [_copied(chunk.mixture(), Tensor.clone) for chunk in self._chunks]
        batches = [(mixture.means, mixture.covariances, mixture.calibration, mixture.betas) for mixture in mixtures]
        entries = {"batches": batches, "example": self.example_output, "progress": self._progress}
        entries |= {"conditions": self.conditions} if self.conditions else {}
        if mixtures[0].log_weights is not None:
            entries["log_weights"] = [mixture.log_weights for mixture in mixtures]
        return super().to_state() | likelihood_state(self.likelihood) | entries

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        likelihood = restore_likelihood(state, user_code)
        chunks = []
        for (means, covariances, calibration, betas), log_weights in zip_longest(
            state["batches"], state.get("log_weights", ())
        ):
            mixture = mixture_of(likelihood, means, covariances, calibration)
            mixture.betas = betas
            mixture.log_weights = log_weights
            chunks.append(Chunk.of(mixture))
        return cls(likelihood, chunks, state["example"], state["progress"], state.get("conditions"))


def _copied(mixture: OutputMixture, copy_tensor: Callable[[Tensor], Tensor]) -> OutputMixture:
    """Return the same mixture, with copies of its means and covariances."""
    result = copy.copy(mixture)
    result.means = copy_tensor(mixture.means)
    if mixture.covariances is not None:
        result.covariances = copy_tensor(mixture.covariances)
    return result


def _postponed(predict: Callable[[Inputs], OutputMixture | CompactBatch], x: Inputs) -> OutputMixture:
    """Return the mixture of a batch of which only the inputs were kept."""
    result = predict(x)
    return result.expand(*result.tensors) if isinstance(result, CompactBatch) else result


def predict_in_batches(
    likelihood: Likelihood,
    inputs: InputBatches,
    predict: Callable[[Inputs], OutputMixture | CompactBatch],
    row_numel: int,
    progress: bool,
) -> Predictive:
    """Return the `Predictive` of all the inputs, where `predict` takes `row_numel` numbers for each row of a batch."""
    chunks: list[Chunk] = []
    store = BlockStore()
    kept_bytes = 0.0
    row_bytes = 0.0
    with progress_bar("Predicting", progress and not inputs.has_few_rows, total=inputs.rows, unit=" rows") as bar:
        for x in inputs.batches(row_numel):
            rows = count_rows(x)
            inputs_are_smaller = rows * row_bytes > 4 * byte_size(*tensors_of(x))
            if kept_bytes + rows * row_bytes > KEPT_BYTES and inputs_are_smaller and not inputs.needs_graph:
                chunks.append(Chunk(rows, partial(_postponed, predict, map_inputs(store.copy, x))))
            elif isinstance(result := predict(x), CompactBatch):
                chunks += result.chunks(store)
            else:
                mixture = _copied(result, store.copy) if chunks and not inputs.needs_graph else result
                chunks.append(Chunk.of(mixture))
                row_bytes = byte_size(mixture.means, mixture.covariances) / rows
                kept_bytes += rows * row_bytes
            bar.update(rows)
    return Predictive(likelihood, chunks, inputs.example_output[:1], progress)
