"""Signs that a fit may mislead, each with its warning."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, warn
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.block_diagonal import Blockwise, Kronecker
from laplacebnn.curvature.structures.low_rank import Truncated
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.categorical import Bernoulli, Categorical
from laplacebnn.likelihoods.gaussian import Gaussian, NoiseLikelihood
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.gauss_newton import Mode

#: A spread this many times above or below 1 is far from the scale that the prior and the start assume.
FAR = 15.0


def _moments(values: Tensor) -> Tensor:
    """The count, sum and sum of squares of each column. Anything but a table is one column."""
    values = values.double().reshape(-1, values.shape[1] if values.ndim == 2 else 1)
    return torch.stack([torch.full_like(values[0], len(values)), values.sum(0), values.square().sum(0)])


@dataclass(frozen=True)
class Scales:
    """The mean square and the variance [2, columns] of real inputs and of real targets, where they are such."""

    inputs: Tensor | None
    targets: Tensor | None

    @classmethod
    def of(cls, problem: Problem) -> "Scales":
        x = problem.example_batch.x
        real = isinstance(x, Tensor) and x.is_floating_point(), isinstance(problem.model.likelihood, NoiseLikelihood)

        def term(batch: Batch) -> list[Any]:
            return [_moments(values) if wanted else [] for values, wanted in zip(batch, real)]  # type: ignore[arg-type]

        def summary(sums: Tensor) -> Tensor:
            square = sums[2] / sums[0]
            variance = square - (sums[1] / sums[0]).square()
            return torch.stack([square, variance.where(variance > 1e-13 * square, 0)])

        return cls(*(summary(sums) if wanted else None for sums, wanted in zip(problem.sum(term), real)))

    @property
    def target_square(self) -> float:
        return 0.0 if self.targets is None else float(self.targets[0].mean())

    @property
    def target_variance(self) -> float:
        return 0.0 if self.targets is None else float(self.targets[1].mean())

    def check(self, linear: bool) -> None:
        if self.targets is not None and not self.targets[1].all():
            warn("The target is constant, so there is no noise level to estimate and its error bars mean little.")
        for name, moments in () if linear else (("x", self.inputs), ("y", self.targets)):
            if moments is None or not moments[1].any():
                continue
            size, spread = moments[:, moments[1] > 0].sqrt()
            # One rare flag among the inputs is harmless, but every target matters.
            smallest = spread.median() if name == "x" else spread.min()
            if size.max() > FAR or smallest < 1 / FAR:
                warn(
                    f"{name} is far from unit scale (root mean square up to {size.max():.3g}, standard deviation "
                    f"down to {spread.min():.3g}), which can spoil the fit. Standardise its columns."
                )


def explains_little(problem: Problem, state: LocalQuadratic) -> bool:
    """Whether the fit removes under half of the error that a constant output makes."""
    likelihood = state.model.likelihood

    def totals(batch: Batch) -> list[Tensor]:
        output = problem.network.run(batch.x).flatten(0, -2)
        return [output.sum(0), output.new_tensor(len(output))]

    def constant_misfit(batch: Batch) -> list[Any]:
        return [likelihood.misfit(constant.expand_as(problem.network.run(batch.x)), batch.y)]

    with torch.no_grad(), problem.network.use_weights(state.model.weights):
        constant = torch.div(*problem.sum(totals))
        null = problem.sum(constant_misfit)[0]
    if isinstance(likelihood, Gaussian | Bernoulli | Categorical):
        return bool(state.misfit.total.sum() > null.total.sum() / 2)
    return bool(likelihood.error(null) - likelihood.error(state.misfit) < null.count.sum() * math.log(2) / 2)


def check_mode(mode: Mode) -> None:
    if not mode.converged:
        warn(
            f"The search for w_MAP did not converge: the gradient norm is {mode.gradient_norm:.3g}, and about "
            f"{mode.remaining:.3g} nats remain. Raise the optimizer's max_steps, standardise the data, or try "
            "another optimizer.",
            ConvergenceWarning,
        )


def check_hyperparameters(state: LocalQuadratic, settled: bool, fixed: tuple[str, ...]) -> None:
    if not settled:
        warn(
            "alpha and beta did not converge: they were still changing in the last round. "
            "See the history, and raise Evidence(max_rounds=).",
            ConvergenceWarning,
        )
    if "alpha" not in fixed and not state.squared_weights.any():
        warn("The weights equal the prior's mean, so they say nothing about alpha, which was left as given.")
    if state.model.beta is None or "beta" in fixed:
        return
    gamma, count = state.gamma_by_beta, state.misfit.count
    if (gamma > 0.8 * count).any():
        warn(
            f"gamma = {gamma.sum():.1f} is close to the number of targets, {count.sum():.0f}, or above it, so beta "
            'is poorly determined. Use more rows or fewer weights, or give beta with Evidence(fixed=("beta",)).'
        )


def check_structure(state: LocalQuadratic) -> None:
    curvature, model = state.curvature, state.model
    if isinstance(curvature, Blockwise) and model.function.dtype == torch.float32:
        limit = 1 / torch.finfo(torch.float32).eps
        for piece in (piece for piece in curvature.pieces if isinstance(piece, Kronecker)):
            alpha = float(model.prior_precision[piece.indices[0]].min())
            if piece.largest(state.scale) > limit * alpha:
                warn(
                    f"The curvature is over {limit:.0e} times alpha = {alpha:.3g}, which Kronecker factors in float32 "
                    "cannot resolve, so error bars may be several times off. Use network.double(), or a larger alpha."
                )
                break
    if isinstance(curvature, Truncated) and curvature.rows.rows < model.function.size:
        least, alpha = float(curvature.spectrum(state.scale).min()), float(model.alpha.min())
        if least > alpha:
            warn(
                f"The smallest eigenvalue that LowRank kept is {least:.3g}, above alpha = {alpha:.3g}, so it may have "
                'dropped directions that the data determine. That widens the error bars. Raise the rank, or use "kron".'
            )


def check_output(state: LocalQuadratic) -> None:
    if not state.misfit.total.isfinite().all():
        raise ValueError("The network's output is NaN or infinite on some rows. Check x and the network.")
