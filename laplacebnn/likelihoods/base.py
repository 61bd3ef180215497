"""What the library needs of a likelihood, all derived from a `torch.distributions` object."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from laplacebnn.core.runtime import differentiable, seeded
from laplacebnn.likelihoods.hessian_sqrt import HessianSqrt

FISHER_DRAWS = 512


@dataclass(frozen=True)
class LossStatistics:
    """What some rows contribute to the error, in a form that serves at any beta.

    `total` and `count` have one entry per beta, or one in all where there is none. `count` counts scalar
    targets. `squares` keeps the squared residuals of a likelihood whose error is not linear in beta.
    """

    total: Tensor
    count: Tensor
    squares: list[Tensor] = field(default_factory=list)

    def __add__(self, other: "LossStatistics") -> "LossStatistics":
        return LossStatistics(self.total + other.total, self.count + other.count, self.squares + other.squares)


class Likelihood(ABC):
    """p(y | network output). A subclass supplies `distribution`, and the rest follows from it.

    Examples
    --------
    >>> class Waiting(Likelihood):
    ...     def distribution(self, output):
    ...         return torch.distributions.Exponential(rate=(-output).exp())
    """

    #: Whether each target depends on its own output alone.
    elementwise = False

    def __init_subclass__(cls) -> None:
        if "distribution" in vars(cls) and "log_prob" not in vars(cls) and cls.log_prob is not Likelihood.log_prob:
            raise TypeError(
                f"{cls.__name__} changes the distribution but inherits another's formulas. Subclass lb.Likelihood."
            )

    @abstractmethod
    def distribution(self, output: Tensor) -> Distribution:
        """The distribution of the targets, given outputs of shape [rows, ...]."""

    def adapted(self, output: Tensor, y: Tensor) -> "Likelihood":
        """This likelihood, checked against a few rows, with whatever it leaves to the data filled in."""
        return self

    def target_shape(self, output: Tensor) -> torch.Size:
        distribution = self.distribution(output)
        return distribution.batch_shape + distribution.event_shape

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        """`y` in the form that `log_prob` takes. `output` is a few rows of output, maybe of other inputs."""
        y = fit_axes(y, self.target_shape(output)).to(output.dtype)
        support = self.distribution(output[:1]).support
        if support is not None and not support.check(y).all():
            raise ValueError(f"y has values outside the support of {type(self).__name__}, which is {support}.")
        return y

    def check_shapes(self, output: Tensor, y: Tensor) -> None:
        expected = self.target_shape(output)
        if y.shape != expected:
            raise ValueError(
                f"Each row of y has shape {tuple(y.shape[1:])}, but the network's output of shape "
                f"{tuple(output.shape[1:])} calls for {tuple(expected[1:])} under {type(self).__name__}. "
                "Change the number of outputs, or the targets."
            )

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        """ln p(y | output) of each row."""
        try:
            distribution = self.distribution(output)
        except ValueError:
            # A trial step can overflow a scale or a rate. That step is bad; the model is not.
            return output.flatten(1).sum(1) * 0 - torch.inf
        return distribution.log_prob(y).reshape(len(y), -1).sum(1)

    def root(self, output: Tensor, y: Tensor) -> HessianSqrt:
        """A root of the expected curvature of -ln p in the outputs, without the factor beta."""
        with differentiable():
            fisher = self._fisher_from_divergence(output.detach())
            if fisher is None:
                fisher = self._fisher_from_draws(output.detach())
        values, vectors = torch.linalg.eigh(fisher)
        return HessianSqrt((vectors * values.clamp(min=0).sqrt()[:, None]).mT)

    def _fisher_from_divergence(self, output: Tensor) -> Tensor | None:
        """The Hessian of KL(p || q) at q = p, where torch has that divergence and it is smooth."""
        moved = output.clone().requires_grad_()
        fixed = self.distribution(output)
        inner = getattr(fixed, "base_dist", fixed)
        if isinstance(inner, torch.distributions.Laplace):
            return None  # autograd sees no curvature at the kink of its divergence
        try:
            divergence = kl_divergence(fixed, self.distribution(moved)).sum()
        except NotImplementedError:
            return None
        slope = torch.autograd.grad(divergence, moved, create_graph=True)[0].flatten(1).sum(0)
        rows = [torch.autograd.grad(entry, moved, retain_graph=True)[0].flatten(1) for entry in slope]
        fisher = torch.stack(rows, 1)
        return fisher if fisher.isfinite().all() else None

    def _fisher_from_draws(self, output: Tensor) -> Tensor:
        scores = []
        for seed, rows in enumerate(output.split(256)):
            repeated = rows.repeat_interleave(FISHER_DRAWS, 0).requires_grad_()
            distribution = self.distribution(repeated)
            with seeded(seed, output.device):
                score = torch.autograd.grad(distribution.log_prob(distribution.sample()).sum(), repeated)[0]
            score = score.reshape(len(rows), FISHER_DRAWS, -1)
            scores.append(score.mT @ score / FISHER_DRAWS)
        return torch.cat(scores)

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        """P(target <= y), elementwise. Without it, quantiles are read from samples."""
        return self.distribution(output).cdf(y)

    def misfit(self, output: Tensor, y: Tensor) -> LossStatistics:
        total = -self.log_prob(output, y).sum(dtype=torch.float64).reshape(1)
        return LossStatistics(total, torch.full_like(total, y.numel()))

    def part(self, output: Tensor, y: Tensor, index: int) -> Tensor:
        """The error that one beta multiplies, up to a constant."""
        return -self.log_prob(output, y).sum()

    def error(self, misfit: LossStatistics) -> Tensor:
        """-ln p(y | w) of those rows, with every constant."""
        return misfit.total.sum()

    def with_error(self, misfit: LossStatistics, error: Tensor) -> LossStatistics:
        """The misfit of the same rows, changed so that it gives this error."""
        return replace(misfit, total=misfit.total + (error - self.error(misfit)) / len(misfit.total))

    def scale(self, device: torch.device) -> Tensor:
        """The factor on each part of the curvature: beta, or 1 where there is none."""
        return torch.ones(1, dtype=torch.float64, device=device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def fit_axes(y: Tensor, shape: torch.Size) -> Tensor:
    """Add or drop trailing axes of length 1, so that (N,) and (N, 1) are the same targets."""
    while y.ndim > len(shape) and y.shape[-1] == 1:
        y = y.squeeze(-1)
    if y.ndim + 1 == len(shape) and 1 in shape[1:]:
        return y.unsqueeze(-1 if shape[-1] == 1 else 1)
    return y
