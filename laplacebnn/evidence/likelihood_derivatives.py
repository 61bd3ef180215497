"""The derivatives of the error E, and of its curvature H, in the coordinates h of a likelihood's own parameters.

They are differences, since a user's likelihood need only take plain numbers. Each is a sum over the rows.
"""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates, Rising, constraint_of
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt, hessian_blocks
from laplacebnn.likelihoods.general.reestimation import SPACING, second_slope, slope
from laplacebnn.likelihoods.general.terms import Terms, terms_of
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.linearised import Linearised
from laplacebnn.prediction.route import Route

#: The step of a first difference of a score or a curvature, which have less rounding than a log-likelihood.
SMALL_STEP = 1e-4


class LikelihoodDerivatives:
    """The derivatives at the weights of `quadratic`, in the k coordinates of the parameters that `names` lists."""

    def __init__(self, quadratic: LocalQuadratic, problem: Problem, names: list[str]) -> None:
        self.quadratic = quadratic
        self.coordinates = LikelihoodCoordinates(quadratic.model.likelihood, names, quadratic.model.device)
        self._problem = problem
        self._route = Route.of_problem(quadratic, problem)
        steps = torch.full_like(self.coordinates.start, SMALL_STEP).diag()
        self._neighbours = list(zip(self._moved(steps), self._moved(-steps)))

    def _moved(self, steps: Tensor) -> list[Likelihood]:
        """Return the likelihood after each of the steps [S, k]."""
        values = self.coordinates.values(self.coordinates.start + steps)
        likelihood = self.coordinates.likelihood
        return [likelihood.with_hyperparameters(dict(zip(values, own))) for own in zip(*values.values())]

    @torch.no_grad()
    def of_error(self) -> tuple[Tensor, Tensor]:
        """Return dE/dh [k] and d^2E/dh^2 [k, k]."""
        model = self.quadratic.model

        def errors_after(steps: Tensor) -> Tensor:
            likelihoods = [model.likelihood, *self._moved(steps[1:])]

            def term(batch: Batch) -> list[Tensor]:
                output = self._problem.network(model.weights, batch.x).double()
                y = batch.y.cast(torch.float64)
                return [torch.stack([-terms_of(likelihood, y).log_prob(output).sum() for likelihood in likelihoods])]

            return self._problem.sum(term, copies=4)[0]

        return error_derivatives(self.coordinates, self.coordinates.start, errors_after)

    @torch.no_grad()
    def by_weights(self) -> tuple[Tensor, Tensor]:
        """Return the gradient [P] of -ln p(y | w) in the weights, and d^2E/dh dw [k, P]."""

        def term(batch: Batch) -> list[Tensor]:
            output, jacobian = self._route.linearise(self.quadratic, batch.x)
            output = output.double()
            y = batch.y.cast(torch.float64)
            scores = [terms_of(self.quadratic.model.likelihood, y).score(output)]
            for ahead, behind in self._neighbours:
                change = terms_of(ahead, y).score(output) - terms_of(behind, y).score(output)
                scores.append(change / (2 * SMALL_STEP))
            return [-jacobian.to(torch.float64).vjp(torch.stack(scores).flatten(2))]

        (sums,) = self._problem.data.sum(term, self._route.batch_rows)
        return sums[0], sums[1:]

    @torch.no_grad()
    def elasticities(self, slopes: Tensor | None) -> Tensor:
        """Return d ln tr(A^-1 H) / dh [k, n_betas] with A^-1 held, as the weights move by any `slopes` dw/dh [k, P].

        The trace is a sum over the rows of the output's variance times the row's curvature.
        """
        linearised = Linearised(self.quadratic)

        def term(batch: Batch) -> list[Tensor]:
            output, jacobian = self._route.linearise(self.quadratic, batch.x)
            covariances = linearised.from_jacobian(batch.x, output, jacobian).covariances
            assert covariances is not None
            output = output.double()
            y = batch.y.cast(torch.float64)
            shifts = output.new_zeros(len(self._neighbours))
            if slopes is not None:
                shifts = SMALL_STEP * jacobian.to(torch.float64).jvp(slopes).view(-1, *output.shape)
            traces = [
                _trace(terms_of(likelihood, y), output + sign * shift, covariances[0].double())
                for neighbours, shift in zip(self._neighbours, shifts)
                for likelihood, sign in zip(neighbours, (1, -1))
            ]
            return [torch.stack(traces)]

        (traces,) = self._problem.data.sum(term, self._route.batch_rows)
        return ((traces[::2] / traces[1::2]).log() / (2 * SMALL_STEP)).nan_to_num(0, 0, 0)

    @torch.no_grad()
    def profile_error(self, step: Tensor, gradient: Tensor) -> float:
        """Return -ln p(y | w) at h + step, less what a Newton step in the weights gains. `gradient` is that at h."""
        (likelihood,) = self._moved(step[None])

        def term(batch: Batch) -> list[Tensor]:
            output, jacobian = self._route.linearise(self.quadratic, batch.x)
            terms = terms_of(likelihood, batch.y.cast(torch.float64))
            score = terms.score(output.double()).flatten(1)[None]
            return [-terms.log_prob(output.double()).sum(), -jacobian.to(torch.float64).vjp(score)]

        error, moved = self._problem.data.sum(term, self._route.batch_rows)
        return float(error - ((moved - gradient) * self.quadratic.precision.solve(moved - gradient)).sum() / 2)


def error_derivatives(
    coordinates: LikelihoodCoordinates, points: Tensor, errors_after: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return dE/dh [..., k] and d^2E/dh^2 [..., k, k] at `points` [..., k].

    `errors_after` maps steps [S, ..., k] from those, of which the first is 0, to E [S, ...].
    """
    owners = coordinates.owners
    size = len(owners)
    # Each beta governs terms of its own, so no pair of them has a second derivative.
    pairs = [(a, b) for a, b in combinations(range(size), 2) if not owners[a] == owners[b] == "beta"]
    # The stencil in the logarithm of a wide gap would move a cut past many rows.
    lengths = (-points).exp().clamp(max=1).where(are_gaps(coordinates), 1)
    axes = torch.ones_like(coordinates.start).diag()
    lines = torch.stack([*axes, *(axes[a] + axes[b] for a, b in pairs)])
    steps = (SPACING * lines[:, None] * lines.new_tensor([[-2], [-1], [1], [2]])).flatten(0, 1)
    steps = torch.cat([0 * steps[:1], steps])
    errors = errors_after(steps.view(len(steps), *[1] * (points.ndim - 1), size) * lengths)
    sides = (errors[1:] - errors[0]).unflatten(0, (-1, 4)).movedim(0, -1)
    stencils = torch.cat([sides[:2], 0 * sides[:1], sides[2:]])
    curvatures = second_slope(stencils)
    hessian = curvatures[..., :size].diag_embed()
    for (a, b), along_both in zip(pairs, curvatures[..., size:].unbind(-1)):
        hessian[..., a, b] = hessian[..., b, a] = (along_both - hessian[..., a, a] - hessian[..., b, b]) / 2
    return slope(stencils)[..., :size] / lengths, hessian / (lengths[..., None] * lengths[..., None, :])


class Marginal(NamedTuple):
    """The curvature of E in h, once the weights follow: G = E_hh - E_hw A^-1 E_wh.

    Attributes
    ----------
    root : Tensor [..., k, k]
        R, with R R' the inverse of G. Any negative curvature counts as positive.
    least_share : Tensor [...]
        The least share of E_hh that is left, in any direction. At 0 the weights can undo a change of h entirely.
    """

    root: Tensor
    least_share: Tensor

    @classmethod
    def of(cls, hessian: Tensor, explained: Tensor, floor: float) -> "Marginal":
        """`explained` is E_hw A^-1 E_wh, and no share is taken to be below `floor`."""
        scale = hessian.diagonal(dim1=-2, dim2=-1).abs().clamp(min=1e-12).rsqrt()[..., None]
        values, vectors = torch.linalg.eigh(scale * hessian * scale.mT)
        whitening = scale * vectors * values.abs().clamp(min=1e-8).rsqrt()[..., None, :]
        taken, vectors = torch.linalg.eigh(whitening.mT @ explained @ whitening)
        shares = (1 - taken).abs()
        return cls(whitening @ vectors * shares.clamp(min=floor).rsqrt()[..., None, :], shares.amin(-1))


def are_gaps(coordinates: LikelihoodCoordinates) -> Tensor:
    """Return whether each coordinate is the logarithm of a gap in a rising vector, [k]."""
    rises = [isinstance(constraint_of(coordinates.likelihood, name), Rising) for name in coordinates.owners]
    return coordinates.start.new_tensor(rises).bool() & ~coordinates.are_locations


def least_share(quadratic: LocalQuadratic) -> float:
    """Return the floor of a `Marginal`. An approximate A may seem to explain all of E_hh."""
    return 1e-8 if quadratic.curvature.is_full else 0.1


def _trace(terms: Terms, output: Tensor, covariance: Tensor) -> Tensor:
    """Return the sum over a batch of tr(S L) for each beta, where S is `covariance` and L the rows' curvature."""
    hessian_sqrt: HessianSqrt = terms.hessian_sqrt(output)
    if isinstance(hessian_sqrt, DiagonalSqrt) or covariance.shape[-1] == 1:
        by_output = covariance.diagonal(dim1=-2, dim2=-1).flatten(1) * hessian_sqrt.diagonal()
    else:
        by_output = (covariance * hessian_blocks(hessian_sqrt, covariance)).sum(-1)
    betas = terms.likelihood.betas(output.device)
    return by_output.reshape(-1, len(betas)).sum(0) * betas
