"""The network linearised at w_MAP, whose outputs are N(y(x, w_MAP), J A^-1 J') (PRML 5.168 to 5.173)."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.memory import cache_rows
from laplacebnn.core.random import seeded
from laplacebnn.core.runtime import differentiable, differentiable_on
from laplacebnn.curvature.jacobians.blocks import FactoredCovariance, Jacobian
from laplacebnn.curvature.jacobians.products import ProductJacobian
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.data.inputs import Inputs
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.classification import ClassLikelihood, has_separate_labels
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import hessian_blocks
from laplacebnn.likelihoods.general.mixture import OutputMixture, check_finite_outputs, mixture_of
from laplacebnn.likelihoods.general.reading import check_shapes
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.networks.inspection.tracing import example_rows
from laplacebnn.prediction.joint import JointOutputs
from laplacebnn.prediction.last_layer import LastLayer
from laplacebnn.prediction.measurements import Measurements
from laplacebnn.prediction.predictive import CompactBatch, Predictive, predict_in_batches
from laplacebnn.prediction.route import LARGEST_COVARIANCE_BLOCK, Route, read_inputs
from laplacebnn.prediction.sums import Pull

#: Added in turn to I - S L. Copies of a row can be interpolated, and rounding then takes their leverage above 1.
JITTERS = (1e-9, 1e-6, 1e-4, 1e-2, 0.5)


class ForeignRowsError(ValueError):
    """Rows cannot be left out, since their leverages show that they were not in the fit."""


@dataclass(frozen=True)
class Linearised:
    """The function f(x) = y(x, w_MAP) + J(x) (w - w_MAP), with weights w from N(w_MAP, A^-1).

    `outputs` and `held_out` take one batch that is ready for the network, and the `Route` for rows of its shape.
    `predictive`, `joint`, `sample_outputs` and `measurements` take any inputs that a user may pass, and make their own
    batches.

    Attributes
    ----------
    quadratic : LocalQuadratic
        The model at w_MAP, and A.
    calibration : Calibration
        Its temperature and tails correct the distribution of the targets. Its other parts change f too.
    sigma : float or None
        The known error that a planned measurement is taken to have.
    """

    quadratic: LocalQuadratic
    calibration: Calibration = UNCALIBRATED
    sigma: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        # What is cached belongs to one device and one module, so a copy prepares its own.
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    # One batch

    @torch.no_grad()
    def route(self, x: Inputs) -> Route:
        """Return the route for batches like `x`. It takes a forward pass on a few of its rows."""
        network = self.quadratic.curvature.jacobians.network
        example = example_rows(x, network.rows_interact)
        return Route.of(self.quadratic, example, network(self.quadratic.model.weights, example)[0].numel())

    def outputs(self, x: Inputs, route: Route) -> OutputMixture:
        """Return the distribution of n rows, each on its own.

        Its one component has the means y(x, w_MAP) [1, n, ...], and the diagonal blocks [1, n, G, g, g] of each row's
        J A^-1 J', where g is `block_size`.
        """
        with torch.set_grad_enabled(route.needs_graph):
            return self.from_jacobian(x, *route.linearise(self.quadratic, x))

    def from_jacobian(self, x: Inputs, output: Tensor, jacobian: Jacobian | ProductJacobian) -> OutputMixture:
        """Return `outputs`, given the result of `Route.linearise`, which does not depend on alpha or beta."""
        if isinstance(jacobian, ProductJacobian):
            blocks = self._covariance_by_products(output, jacobian)
        else:
            blocks = self.quadratic.precision.output_covariance(jacobian, self.block_size(output))
        mixture = self._mixture(output, blocks)
        return mixture.corrected(self.calibration.at(x, output)) if self.calibration.corrects_rows else mixture

    def held_out(self, batch: Batch, route: Route, all_copies: bool = False) -> OutputMixture:
        """Return what `outputs` would be for each of these training rows, had the fit not seen the row.

        Let S be the row's J A^-1 J', and g and L the gradient and the Hessian of its error in its outputs. The
        covariance becomes S* = (I - S L)^-1 S, and the mean moves by S* g. Both are exact for a linear model with
        Gaussian noise. Of the calibration, only the temperature and the tails apply.

        Parameters
        ----------
        all_copies : bool
            Leave out the whole of a row whose weight is above 1, and not just one copy of it.
        """
        return self.left_out(Linearised(self.quadratic).outputs(batch.x, route), batch.y, all_copies)

    def left_out(self, mixture: OutputMixture, y: Targets, all_copies: bool = False) -> OutputMixture:
        """Return `held_out`, given the uncalibrated `outputs` on those rows and their targets."""
        quadratic = self.quadratic
        assert mixture.covariances is not None
        output = mixture.means[0].double()
        covariance = mixture.covariances[0].double()
        check_shapes(mixture.likelihood, output, y.values)
        terms = terms_of(mixture.likelihood, (y if all_copies else y.at_most_once()).cast(torch.float64))
        # Any other A does not hold L in full, so taking L out could leave a negative precision.
        if quadratic.curvature.is_full and quadratic.curvature_type.is_ggn:
            betas = quadratic.curvature_scale.expand(output.shape).reshape(covariance.shape[:-1])
            hessian = hessian_blocks(terms.hessian_sqrt(output), covariance) * betas[..., None]
            covariance = _without_own_row(covariance, hessian, JITTERS if all_copies else JITTERS[:1])
        shift = covariance @ -terms.score(output).reshape(*covariance.shape[:-1], 1)
        return self._mixture(output + shift.view(output.shape), covariance)

    def tangent(self, x: Inputs, route: Route, with_variances: bool = True) -> tuple[OutputMixture, Pull]:
        """Return `outputs`, or only their means, and the map to gradients by the weights and by any further slopes."""
        products = self.products(x)
        scale, basis, noise = self.calibration.at(x, products.output)
        if with_variances:
            mixture = self.outputs(x, route)
        else:
            likelihood = self.quadratic.model.likelihood
            mixture = mixture_of(likelihood, products.output[None], None, self.calibration.of_targets)
            mixture.betas = None if noise is None else 1 / noise[None]

        def pull(slopes: Tensor) -> Tensor:
            by_slopes = torch.einsum("qnc,nck->qck", slopes.flatten(1, -2), basis.flatten(0, -3))
            return torch.cat([products.vjp(slopes[:, 0] * scale), by_slopes.flatten(1)], 1)[:, None]

        return mixture, pull

    def products(self, x: Inputs) -> ProductJacobian:
        return ProductJacobian(self.quadratic.curvature.jacobians.network, self.quadratic.model.weights, x)

    def solve(self, gradients: Tensor) -> Tensor:
        """Multiply the gradients [Q, 1, D] that `tangent` gives by their covariance."""
        size = self.quadratic.model.dim
        by_weights = self.quadratic.precision.solve(gradients[:, 0, :size])[:, None]
        return self.calibration.variance_factor * torch.cat([by_weights, gradients[..., size:]], 2)

    def block_size(self, output: Tensor) -> int:
        """Return how many neighbouring outputs a prediction has the joint covariance of: the last axis, or 1."""
        is_joint = output.shape[-1] <= LARGEST_COVARIANCE_BLOCK
        return output.shape[-1] if is_joint and not has_separate_labels(self.quadratic.model.likelihood) else 1

    def _mixture(self, output: Tensor, blocks: Tensor) -> OutputMixture:
        blocks = blocks.reshape(1, len(output), -1, *blocks.shape[-2:])
        return mixture_of(self.quadratic.model.likelihood, output[None], blocks, self.calibration.of_targets)

    def _covariance_by_products(self, output: Tensor, jacobian: ProductJacobian) -> Tensor:
        """Return the blocks [n, G, g, g] of J Z'Z J', without holding more than one product at a time."""
        likelihood = self.quadratic.model.likelihood
        block_size = self.block_size(output)
        if jacobian.count > LARGEST_COVARIANCE_BLOCK and not likelihood.is_classification:
            block_size = 1  # so few directions say little about the covariances of so many pixels
        total = output.new_zeros(())
        for tangent in jacobian.tangents(self.quadratic.precision.directions):
            if block_size == 1 and isinstance(likelihood, ClassLikelihood):
                tangent = likelihood.without_idle_shift(tangent, output)
            blocks = tangent.reshape(len(output), -1, block_size, 1)
            total = torch.addcmul(total, blocks, blocks.mT)
        return total

    def _compact_outputs(self, x: Inputs, route: Route) -> OutputMixture | CompactBatch:
        """Return `outputs`, except that a last layer's covariances stay factored until they are needed."""
        if route.needs_graph or route.by_products or self.calibration.corrects_rows:
            return self.outputs(x, route)
        with torch.no_grad():
            output, jacobian = route.linearise(self.quadratic, x)
            assert isinstance(jacobian, Jacobian)
            block_size = self.block_size(output)
            factored = self.quadratic.precision.factored_output_covariance(jacobian) if block_size > 1 else None
            if factored is None:
                return self.from_jacobian(x, output, jacobian)
        check_finite_outputs(output, factored.variances)
        basis = factored.basis

        def expand(means: Tensor, variances: Tensor) -> OutputMixture:
            return self._mixture(means, FactoredCovariance(variances.flatten(0, 1), basis).blocks(block_size))

        by_row = factored.variances.unflatten(0, (len(output), -1))
        return CompactBatch([output, by_row], expand, cache_rows(output[0].numel() * block_size, output.device))

    # Any inputs

    def predictive(self, x: Any, progress: bool) -> Predictive:
        """Return the distribution of the targets at the N rows of `x`: `outputs`, through the likelihood."""
        grad_enabled = torch.is_grad_enabled()
        model = self.quadratic.model
        # The user's own code may use any device.
        with differentiable() if model.function.runs_user_code else differentiable_on(model.device):
            inputs, route = read_inputs(self.quadratic, x, grad_enabled)
            few = None if route.by_products else inputs.as_one_batch(route.row_numel)
            if few is not None and self._last_layer is not None:
                quick = self._last_layer.predictive(few)
                if quick is not None:
                    return quick
            predict = partial(self._compact_outputs, route=route)
            return predict_in_batches(model.likelihood, inputs, predict, route.row_numel, progress)

    @cached_property
    def _last_layer(self) -> LastLayer | None:
        return LastLayer.of(self.quadratic, self.calibration, torch.float64)

    def shifted_predictive(self, x: Any, shifts: Tensor, progress: bool) -> Predictive:
        """Return `predictive` with a component for each shift [M, P] of the weights, for `by_likelihood` to split."""

        def outputs(batch: Inputs, route: Route) -> OutputMixture:
            with torch.set_grad_enabled(route.needs_graph):
                output, jacobian = route.linearise(self.quadratic, batch)
                mixture = self.from_jacobian(batch, output, jacobian)
                assert mixture.covariances is not None
                mixture.means = output + jacobian.to(torch.float64).jvp(shifts).view(-1, *output.shape).to(output)
                mixture.covariances = mixture.covariances.expand(len(shifts), -1, -1, -1, -1)
                return mixture

        return predict_by_route(self.quadratic, x, outputs, progress)

    def joint(self, x: Any) -> JointOutputs:
        """Return the Gaussian over all N C outputs at `x` together, whose `covariance()` is J A^-1 J'."""
        return JointOutputs(self.quadratic, x, self.calibration)

    def sample_outputs(self, x: Any, n: int, seed: int | None = None) -> Tensor:
        """Draw n whole functions f at the rows of `x`, [n, N, ...]."""
        with seeded(seed, self.quadratic.model.device):  # reading a loader draws numbers too
            return self.joint(x).sample(n, seed)

    def measurements(self, x: Any) -> list[tuple[float, Measurements]]:
        """Return what measuring each row of `x` would tell, as the one member, of weight 1, that `select` plans for."""
        return [(1.0, Measurements.of_network(self.quadratic, x, self.sigma, self.calibration))]


def predict_by_route(
    quadratic: LocalQuadratic, x: Any, outputs: Callable[..., OutputMixture | CompactBatch], progress: bool
) -> Predictive:
    """Return the `Predictive` whose batches are `outputs(batch, route)`, on the route that `quadratic` takes."""
    grad_enabled = torch.is_grad_enabled()
    with differentiable():
        inputs, route = read_inputs(quadratic, x, grad_enabled)
        predict = partial(outputs, route=route)
        return predict_in_batches(quadratic.model.likelihood, inputs, predict, route.row_numel, progress)


def _without_own_row(covariance: Tensor, hessian: Tensor, jitters: tuple[float, ...]) -> Tensor:
    """Return (I - S L)^-1 S, for the blocks [n, G, g, g] of the covariance S and the Hessian L."""
    eye = torch.eye(covariance.shape[-1], device=covariance.device).to(covariance)
    variances = covariance.diagonal(dim1=-2, dim2=-1)
    widened = covariance
    possible = torch.zeros_like(variances[..., 0], dtype=torch.bool)
    for jitter in jitters:
        trial = torch.linalg.solve_ex((1 + jitter) * eye - covariance @ hessian, covariance).result
        widened = widened.where(possible[..., None, None], trial)
        # Leaving out a row that was in the fit can only raise its variances.
        possible = (widened.diagonal(dim1=-2, dim2=-1) >= 0.99 * variances - 1e-12).all(-1)
        if possible.all():
            break
    if (~possible).sum() > max(1, possible.numel() // 20):
        raise ForeignRowsError(
            "leave_one_out needs the rows that the posterior was fitted on. Use validation= instead."
        )
    return ((widened + widened.mT) / 2).where(possible[..., None, None], covariance)
