"""The one training loop: Adam at a constant rate until the objective levels off, then a linear decay to zero."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, check_count, check_positive, warn
from laplacebnn.core.runtime import progress_bar
from laplacebnn.core.torch_compat import FusedAdam

#: The steps between two looks at the objective, which are the only waits for the device.
WINDOW = 50
#: A gradient is clipped to this many times the running norm.
CLIP = 5.0
#: The weight of the latest step in that running norm.
NORM_DECAY = 0.05
REMEDY = "Lower learning_rate, standardise the data, or pass support= if a density is not defined everywhere."


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The learning rate and the length of a run, which has a constant phase and then a decay.

    Attributes
    ----------
    rate : float
        The learning rate of the constant phase.
    steps : int or None
        The length of the run, half of it at the constant rate. With None, the rate holds until the objective levels.
    warmup : int
        The first steps, which the test for a level objective ignores.
    least, most : int
        Without `steps`, the fewest and the most steps of the constant phase.
    cooling : int
        Without `steps`, the fewest steps of the decay, which averages out the noise.
    tolerance : float
        The largest rise that counts as level. It compares the last quarter of the run, or at most 1,000 steps, with
        the stretch before.
    two_sided : bool
        Whether a fall in the objective also means that it is not yet level.
    is_done : callable, optional
        Says whether the constant phase may end, in place of the test for a level objective.
    """

    rate: float
    steps: int | None = None
    warmup: int = 0
    least: int = 300
    most: int = 20_000
    cooling: int = 1000
    tolerance: float = 0.01
    two_sided: bool = False
    is_done: Callable[[], bool] | None = None

    def level(self, means: Sequence[float]) -> bool:
        """Return whether the objective has levelled off, given its mean in each window so far."""
        if self.is_done is not None:
            return self.is_done()
        means = means[self.warmup // WINDOW :]
        span = min(20, max(2, len(means) // 4))
        if len(means) < 2 * span:
            return False
        rise = statistics.fmean(means[-span:]) - statistics.fmean(means[-2 * span : -span])
        if self.two_sided:
            rise = abs(rise)
        jumps = [abs(after - before) for before, after in itertools.pairwise(means[-2 * span :])]
        # The median jump is about a window's standard error. A steady climb still shows, as it rises by span jumps.
        noise = statistics.median(jumps) * math.sqrt(2 / span)
        return rise < self.tolerance + noise


class Run(NamedTuple):
    """The result of `train`: the objective at each step, and whether it levelled off."""

    history: tuple[float, ...]
    converged: bool


def cooling_steps(minimum: int, n_batches: float) -> int:
    """Return the length of a decay that covers ten passes over the data, within `minimum` and 10,000 steps."""
    return max(minimum, min(10_000, int(10 * n_batches)))


def check_options(learning_rate: float | None, **counts: int | None) -> None:
    """Check a learning rate and some named counts, any of which may be None."""
    if learning_rate is not None:
        check_positive("learning_rate", learning_rate)
    for name, count in counts.items():
        if count is not None:
            check_count(name, count)


def with_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return a tensor that equals `value` and has the gradient of `surrogate`."""
    return surrogate - surrogate.detach() + value.detach()


class _ClippedAdam:
    """Adam that maximises, with the gradient clipped to a multiple of its running norm.

    Huge first gradients would stall Adam for hundreds of steps, and one NaN would stall it for good.
    """

    def __init__(self, parameters: list[Tensor], rate_factor: float) -> None:
        self.parameters = parameters
        self._take_gradients()  # any from before the run
        self._rate_factor = rate_factor
        self._adam = FusedAdam(parameters, maximize=True)
        self._limit: Tensor | None = None

    def _take_gradients(self) -> list[Tensor]:
        gradients = []
        for parameter in self.parameters:
            gradients.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            parameter.grad = None
        return gradients

    def step(self, value: Tensor, rate: float) -> Tensor:
        """Step up the gradient, and clear it. Return the objective's `value`, or NaN if either is not finite."""
        gradients = self._take_gradients()
        norms = [torch.linalg.vector_norm(gradient, dtype=torch.float64) for gradient in gradients]
        norm = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
        # 0 * x is NaN unless x is finite. Unlike an `if`, this does not wait for the device.
        norm.add_(value, alpha=0)
        if self._limit is None:
            self._limit = CLIP * norm.nan_to_num(1.0, 1.0)
        clipped_norm = torch.fmin(norm, self._limit)
        self._limit.add_(self._limit, alpha=-NORM_DECAY).add_(clipped_norm, alpha=CLIP * NORM_DECAY).clamp_(min=1e-20)
        factor = clipped_norm.div_(norm)
        for gradient in gradients:
            gradient.mul_(factor).nan_to_num_(0.0, 0.0, 0.0)
        self._adam.step(gradients, rate * self._rate_factor)
        return value.add(norm, alpha=0)


def train(
    name: str,
    groups: Iterable[tuple[Iterable[Tensor], float]],
    objective: Callable[[int], Tensor],
    schedule: Schedule,
    progress: bool,
    each_window: Callable[[int], object] = lambda step: None,
) -> Run:
    """Maximise a noisy objective, and leave the parameters at their average over the last steps.

    Parameters
    ----------
    name : str
        The method's name, for the progress bar and for messages.
    groups : pairs of parameters and a factor on their learning rate
    objective : callable
        Maps the number of the step, from 1, to a scalar. If the scalar has no graph, the call must itself have set the
        `grad` of each parameter.
    each_window : callable
        Called with the number of the step after every `WINDOW` steps, and after the last.
    """
    optimizers = [_ClippedAdam(parameters, factor) for group, factor in groups if (parameters := list(group))]
    iterates = [parameter.detach() for optimizer in optimizers for parameter in optimizer.parameters]
    averages = [iterate.clone() for iterate in iterates]
    n_averaged = 0
    history: list[float] = []
    window: list[Tensor] = []
    window_means: list[float] = []
    levelled = False
    # Without `steps`, these are set once the objective levels off.
    decay_start = schedule.steps // 2 if schedule.steps else math.inf
    last_step = schedule.steps or math.inf
    with progress_bar(name, progress, total=schedule.steps, unit=" steps") as bar:
        for step in itertools.count(1):
            rate = schedule.rate * _rate_factor(step, decay_start, last_step)
            window.append(_ascend(optimizers, objective(step), rate))
            # The mean of every fifth iterate in the second half of the decay has a third of the noise of the last one.
            if step > (decay_start + last_step) / 2 and (last_step - step) % 5 == 0:
                n_averaged += 1
                for average, iterate in zip(averages, iterates):
                    average.lerp_(iterate, 1 / n_averaged)
            if len(window) < WINDOW and step < last_step:
                continue

            history += torch.stack(window).tolist()
            window_means.append(_window_mean(name, history, len(window)))
            bar.update(len(window))
            window.clear()
            each_window(step)
            if step >= last_step:
                break
            if not levelled and step <= decay_start and (schedule.steps or step >= schedule.least):
                levelled = schedule.level(window_means)
            if last_step == math.inf and (levelled or step >= schedule.most):
                decay_start = step
                last_step = step + max(schedule.cooling, step // 2)
                bar.total = last_step
    for average, iterate in zip(averages, iterates):
        iterate.copy_(average)
    return Run(tuple(history), _check_convergence(name, history, levelled))


def _ascend(optimizers: list[_ClippedAdam], value: Tensor, rate: float) -> Tensor:
    """Take one step up the objective. Return its `value` detached, or NaN if the value or a gradient is not finite."""
    if value.requires_grad:
        value.backward()
        value = value.detach()
    for optimizer in optimizers:
        value = optimizer.step(value, rate)
    return value


def _rate_factor(step: int, decay_start: float, last_step: float) -> float:
    """Return the factor on the learning rate: a ramp up to 1 over 20 steps, and a linear decay after `decay_start`."""
    if step <= decay_start:
        return min(1, step / 20)
    return (last_step + 1 - step) / (last_step + 1 - decay_start)


def _skipped_steps(history: list[float]) -> list[int]:
    return [step for step, value in enumerate(history, 1) if not math.isfinite(value)]


def _window_mean(name: str, history: list[float], length: int) -> float:
    """Return the mean of the finite values among the last `length`. Raise an error if most are not finite."""
    finite = [value for value in history[-length:] if math.isfinite(value)]
    if 2 * len(finite) < length:
        first = _skipped_steps(history)[0]
        raise RuntimeError(
            f"{name} diverged: the objective or its gradient is NaN or infinite from step {first}. {REMEDY}"
        )
    return statistics.fmean(finite)


def _check_convergence(name: str, history: list[float], levelled: bool) -> bool:
    """Return whether the run converged, and warn if it did not. Steps skipped in its second half bias the result."""
    skipped = _skipped_steps(history)
    if skipped and skipped[-1] > len(history) // 2:
        message = f"{name} skipped {len(skipped)} steps that gave NaN or infinity, last at step {skipped[-1]}. {REMEDY}"
        warn(message, ConvergenceWarning)
        return False
    if not levelled:
        message = f"{name} did not converge: it was still moving at step {len(history)}. Raise steps or learning_rate."
        warn(message, ConvergenceWarning)
    return levelled
