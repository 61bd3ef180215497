"""What measuring the targets at some inputs would tell, under a Gaussian posterior over linear weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.random import redirected, seeded
from laplacebnn.curvature.jacobians.blocks import DenseBlock, Jacobian
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.inputs import Inputs
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.prediction.route import read_inputs


def expected_directions(likelihood: Likelihood, output: Tensor, sigma: float | None) -> Tensor:
    """Return the directions [n, K, C] of each row's expected curvature, with beta and any known error."""
    # It needs no targets, only some of the right shape and kind.
    with seeded(0, output.device), redirected():
        values = likelihood.distribution(output).sample()
    y = Targets.unchecked(values, {"sigma": torch.full_like(output, sigma)} if sigma else None)
    return terms_of(likelihood, y).directions(output)


def _measure(
    quadratic: LocalQuadratic, x: Inputs, sigma: float | None, calibration: Calibration
) -> tuple[Jacobian, Tensor]:
    """Return one batch's G, and G A^-1 G' [n, K, K]. The slopes of a widening are further weights, after the P."""
    model = quadratic.model

    def directions(output: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the directions [n, K, C] to multiply J by, and any G of the slopes [n, K, C, 2 D]."""
        plain = expected_directions(model.likelihood, output, sigma)
        if not calibration.corrects_rows:
            return plain, None
        scale, basis, noise = calibration.at(x, output)
        if noise is not None:
            plain = plain * (noise * model.betas).rsqrt().flatten(1)[:, None]
        of_slopes = (plain[..., None] * basis.flatten(1, -2)[:, None]).unflatten(2, (-1, output.shape[-1])).sum(2)
        return (plain * scale.flatten(1)[:, None]).to(output), of_slopes

    output, jacobian = quadratic.curvature.jacobians(model.weights, x, lambda own: HessianSqrt(directions(own)[0]))
    jacobian = jacobian.to(torch.float64)
    covariances = quadratic.precision.output_covariance(jacobian, jacobian.count)[:, 0]
    of_slopes = None if calibration.widening is None else directions(output)[1]
    if of_slopes is None:
        return jacobian, covariances
    indices = model.dim + torch.arange(of_slopes[0, 0].numel(), device=model.device).view(of_slopes.shape[2:])
    jacobian = replace(jacobian, blocks=[*jacobian.blocks, DenseBlock(indices, of_slopes)])
    return jacobian, covariances + of_slopes.flatten(2) @ of_slopes.flatten(2).mT


def _solve(quadratic: LocalQuadratic, vectors: Tensor) -> Tensor:
    """Multiply vectors by A^-1. Any entries after the P weights are standard normal."""
    size = quadratic.model.dim
    return torch.cat([quadratic.precision.solve(vectors[:, :size]), vectors[:, size:]], 1)


@dataclass(frozen=True)
class Measurements:
    """N possible measurements. Each observes K numbers G w, with noise of unit variance.

    Attributes
    ----------
    jacobians : list of Jacobian
        G, batch by batch. For Gaussian noise it is the Jacobian of the outputs times the root of beta.
    covariances : Tensor [N, K, K]
        Each row's G A^-1 G'.
    solve : callable
        Multiplies vectors [S, P] by A^-1.
    """

    jacobians: list[Jacobian]
    covariances: Tensor
    solve: Callable[[Tensor], Tensor]

    @classmethod
    def of_network(
        cls, quadratic: LocalQuadratic, x: Any, sigma: float | None, calibration: Calibration = UNCALIBRATED
    ) -> "Measurements":
        """Return the measurements at `x`. `sigma` is their known error, if the training targets had one."""
        model = quadratic.model
        provider = quadratic.curvature.jacobians
        inputs, route = read_inputs(quadratic, x, grad_enabled=False)
        numel = provider.numel(model.weights, inputs.example_inputs, separable=False)
        kept_numel = numel.inputs + inputs.n_outputs * (numel.per_direction + 4 * inputs.n_outputs)
        with torch.no_grad():
            batches = inputs.batches(route.row_numel, kept_numel)
            jacobians, covariances = zip(*(_measure(quadratic, batch, sigma, calibration) for batch in batches))
        return cls(list(jacobians), torch.cat(covariances), partial(_solve, quadratic))

    def __len__(self) -> int:
        return len(self.covariances)

    def jvp(self, vectors: Tensor) -> Tensor:
        """Return G v [N, K, S] for vectors [S, P]."""
        return torch.cat([jacobian.jvp(vectors).permute(1, 2, 0) for jacobian in self.jacobians])

    def row(self, index: int) -> Tensor:
        """Return one measurement's G [K, P]."""
        for jacobian in self.jacobians:
            if index < jacobian.rows:
                break
            index -= jacobian.rows
        units = self.covariances.new_zeros(jacobian.count, jacobian.rows, jacobian.count)
        units[:, index].diagonal().fill_(1)
        return jacobian.vjp(units)
