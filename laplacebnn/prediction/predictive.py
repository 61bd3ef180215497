"""The one kind of prediction that every method returns."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from laplacebnn.core.buffers import BlockStore, concatenate
from laplacebnn.core.errors import check_count, check_level
from laplacebnn.core.memory import batch_rows, check_memory
from laplacebnn.core.posterior import Immutable
from laplacebnn.core.random import redirected_if_foreign, seeded
from laplacebnn.core.runtime import differentiable, progress_bar
from laplacebnn.core.saving.serialize import State, Stateful, UserCode
from laplacebnn.data.inputs import Inputs, byte_size, count_rows, map_inputs, tensors_of
from laplacebnn.data.targets import Targets, as_targets
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.likelihoods.general.reading import check_has_noise, check_shapes, read_targets
from laplacebnn.likelihoods.general.state import likelihood_state, restore_likelihood
from laplacebnn.likelihoods.noise import needs_sigma
from laplacebnn.prediction.input_batches import InputBatches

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
        Maps some rows of each of the `tensors` to the mixture of those rows.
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
    [N, C]. In general `output_*` have the shape of the network's output, and the rest that of the targets.
    For classes, the target is taken as one-hot: `mean` is `probs`, and `variance` is p (1 - p).
    """

    kind = "predictive"

    def __init__(self, likelihood: Likelihood, chunks: Sequence[Chunk], example: Tensor, progress: bool) -> None:
        self._likelihood = likelihood
        self._chunks = chunks
        self._example = example
        self._progress = progress
        self._rows = sum(chunk.rows for chunk in chunks)

    def __len__(self) -> int:
        return self._rows

    def _mapped(
        self, function: Callable[[OutputMixture, slice], OutputMixture], likelihood: Likelihood | None
    ) -> "Predictive":
        """Return the prediction whose batches are `function` of these and their rows, perhaps in another likelihood."""

        def apply(chunk: Chunk, start: int) -> OutputMixture:
            return function(chunk.mixture(), slice(start, start + chunk.rows))

        starts = accumulate((chunk.rows for chunk in self._chunks), initial=0)
        chunks = [Chunk(chunk.rows, partial(apply, chunk, start)) for chunk, start in zip(self._chunks, starts)]
        chunks[0].mixture()  # so that an error comes now
        return Predictive(likelihood or self._likelihood, chunks, self._example, self._progress)

    @differentiable()
    def _compute(self, method: str, *arguments: Any, y: Targets | None = None, copies: int = 1) -> Tensor:
        """Call the named method of `OutputMixture` on every batch, and join the results.

        The method is given `arguments`, or the batch's rows of `y`. Its result is `copies` times an output in size.
        """
        return concatenate(self._results(method, arguments, y, copies), self._rows)

    def _results(self, method: str, arguments: tuple[Any, ...], y: Targets | None, copies: int) -> Iterator[Tensor]:
        done = 0
        with progress_bar("Predicting", self._progress, total=self._rows, unit=" rows") as bar:
            for chunk in self._chunks:
                mixture = chunk.mixture()
                row_numel = mixture.row_numel("log_prob" if method == "log_prob_of" else method)
                step = batch_rows(row_numel + copies * self._example.numel(), self._example.device)
                for start in range(0, mixture.rows, step):
                    part = mixture.take(slice(start, start + step))
                    if y is not None:
                        arguments = (y[done : done + part.rows],)
                        check_shapes(self._likelihood, part.means[0], arguments[0].values)
                    with redirected_if_foreign(part):
                        result = getattr(part, method)(*arguments)
                    yield result.to(self._example.dtype) if result.is_floating_point() else result
                    done += part.rows
                    bar.update(part.rows)
                del mixture, part  # so that two batches are never in memory together

    def _in_network_shape(self, values: Tensor) -> Tensor:
        """Move the classes back to the axis where the network put them."""
        if self._likelihood.class_dim is None or values.ndim < 3:
            return values
        return values.movedim(-1, self._likelihood.class_dim)

    @cached_property
    def output_mean(self) -> Tensor:
        """The mean of the network's output: for classes, of the logits."""
        return self._in_network_shape(self._compute("output_mean"))

    @cached_property
    def output_variance(self) -> Tensor:
        """The variance of the network's output: g'A^-1 g for a Laplace posterior."""
        return self._in_network_shape(self._compute("output_variance"))

    @cached_property
    def mean(self) -> Tensor:
        """The mean of a new target."""
        return self._in_network_shape(self._compute("mean"))

    @cached_property
    def probs(self) -> Tensor:
        """Class probabilities. For `Bernoulli`, P(y = 1)."""
        return self._in_network_shape(self._compute("probs"))

    @cached_property
    def _variance_components(self) -> Tensor:
        return self._compute("variance_components")

    @cached_property
    def epistemic_variance(self) -> Tensor:
        """The part of the variance that more data would remove."""
        return self._in_network_shape(self._variance_components[..., 0].clone())

    @cached_property
    def aleatoric_variance(self) -> Tensor:
        """The noise: 1/beta for a Gaussian likelihood."""
        return self._in_network_shape(self._variance_components[..., 1].clone())

    @cached_property
    def variance(self) -> Tensor:
        """The variance of a new target, noise included (PRML 5.173)."""
        return self._in_network_shape(self._variance_components.sum(-1))

    @cached_property
    def std(self) -> Tensor:
        """The square root of `variance`."""
        return self._in_network_shape(self._variance_components.sum(-1).sqrt())

    def targets(self, y: Any) -> Tensor:
        """Check `y`, and return it in the shape of `mean`, or as class indices. A missing one is NaN, or -1."""
        read = self._read(y)
        return read.values.where(read.entry_weights > 0, _missing(read.values))

    def _read(self, y: Any) -> Targets:
        y = Targets.unchecked(y) if isinstance(y, Tensor) and y.requires_grad else as_targets(y)
        if len(y) != self._rows:
            raise ValueError(f"y has {len(y)} rows, but the prediction is for {self._rows}.")
        return read_targets(self._likelihood, y, self._example)

    def log_prob(self, y: Any) -> Tensor:
        """Return ln p(y | x) of each row, joint over its outputs, [N].

        For `Targets` the noise includes each sigma, a limit is scored by its tail, and a value of weight 0 is left
        out. Other weights do not scale the result, so use them in an average.
        """
        y = self._read(y)
        if needs_sigma(self._likelihood) and self._chunks[0].mixture().covariances is None:
            check_has_noise(self._likelihood, y)  # sampled outputs alone have no density
        return self._compute("log_prob_of", y=y)

    def quantile(self, q: Any) -> Tensor:
        """Return each target's quantile; for classes, that of each probability. Several levels add a first axis."""
        if hasattr(q, "tolist"):
            q = q.tolist()
        if isinstance(q, Sequence) and not isinstance(q, str):
            return torch.stack([self.quantile(level) for level in q])
        check_level("q", q)
        with seeded(0, self._example.device):
            return self._in_network_shape(self._compute("quantile", float(q)))

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Return the lower and upper ends of the central interval with this probability."""
        check_level("level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw targets [n, N, ...], each row on its own. Classes come as labels."""
        check_count("n", n)
        needed = 16 * n * self._rows * self._example.numel()
        check_memory(needed, self._example.device, f"{n:,} samples of {self._rows:,} rows", "Draw fewer.")
        with seeded(seed, self._example.device):
            return self._compute("sample", n, copies=4 * n).transpose(0, 1)

    def entropy(self) -> Tensor:
        """Return the entropy of each row's targets in nats, [N]. Several labels in a row add up."""
        with seeded(0, self._example.device):
            return self._compute("entropy")

    def mutual_information(self) -> Tensor:
        """Return what each row's targets would tell about the weights, in nats, [N]."""
        with seeded(0, self._example.device):
            return self._compute("mutual_information")

    def __repr__(self) -> str:
        shape = (self._rows, *self._in_network_shape(self._example).shape[1:])
        return f"Predictive({type(self._likelihood).__name__} likelihood, outputs of shape {shape})"

    def can_be_saved(self) -> bool:
        return False

    def to_state(self) -> State:
        # A pickle of a view would hold its whole block.
        mixtures = (_copied(chunk.mixture(), Tensor.clone) for chunk in self._chunks)
        batches = [(mixture.means, mixture.covariances, mixture.calibration, mixture.betas) for mixture in mixtures]
        entries = {"batches": batches, "example": self._example, "progress": self._progress}
        return super().to_state() | likelihood_state(self._likelihood) | entries

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        likelihood = restore_likelihood(state, user_code)
        chunks = []
        for means, covariances, calibration, betas in state["batches"]:
            mixture = mixture_of(likelihood, means, covariances, calibration)
            mixture.betas = betas
            chunks.append(Chunk.of(mixture))
        return cls(likelihood, chunks, state["example"], state["progress"])


def _missing(values: Tensor) -> float | int:
    """Return what stands for a missing target: NaN, or -1 among class indices."""
    return torch.nan if values.is_floating_point() else -1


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
    with progress_bar("Predicting", progress, total=inputs.rows, unit=" rows") as bar:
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
