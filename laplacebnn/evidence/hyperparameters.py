"""Parameters of a network that the evidence learns as hyperparameters, and the evidence's gradient in them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.data_checks import DataMoments
from laplacebnn.model.model import Model
from laplacebnn.networks.wide import Wide
from laplacebnn.priors.named import NamedPriors
from laplacebnn.priors.prior import find_named


def learned_names(model: Model, patterns: Sequence[str] | None) -> list[str]:
    """Return the names of the parameters that match `Evidence(learn=)`, or for None the network's own choice."""
    module = model.function.module
    if patterns is None:
        return list(module.hyperparameters) if isinstance(module, Wide) else []
    names = [name for name, _ in module.named_parameters()]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"learn={pattern!r} matches no parameter. They are: {', '.join(names)[:300]}.")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


class Hyperparameters:
    """The learned parameters, as one unconstrained vector. A parameter's named prior is its hyperprior.

    Attributes
    ----------
    model : Model
        The model without them among its weights. Its network is a private copy, which `assign` changes in place.
    """

    def __init__(self, model: Model, names: list[str]) -> None:
        if model.function.is_formula or all(parameter.name in names for parameter in model.function.slices):
            raise ValueError("learn= needs a network with other weights to infer. Leave some of them out of it.")
        named = find_named(model.prior.parameters, model.function)
        self._given_priors = {parameter.name: prior for parameter, prior in named.items()}
        self.model = model.with_own_module(frozen=names)
        self._slices = self.model.function.with_free(dict.fromkeys(names)).slices
        self._tensors = [parameter.value for parameter in self._slices]

    def start_from(self, moments: DataMoments) -> Tensor:
        """Return the first vector. A wide network takes it, and its hyperpriors, from the data's moments."""
        priors: dict[str, Any] = self._given_priors
        module = self.model.function.module
        #: Whether the network asks for weak hyperpriors on alpha and beta too.
        self.guards_few_rows = isinstance(module, Wide)
        if isinstance(module, Wide) and moments.inputs is not None:
            y_mean = 0.0 if moments.targets is None else moments.targets.mean
            priors = module.start_from(moments.inputs.mean, moments.inputs.variance.sqrt(), y_mean) | priors
        values = torch.cat([tensor.flatten() for tensor in self._tensors]).double()
        self._priors = NamedPriors({own: priors.get(own.name) for own in self._slices}, len(values))
        self._priors.check_start(values)
        point = self._priors.unconstrain(values[None])[0][0]
        #: How far each coordinate may be expected to move.
        self.sizes = torch.where(self._priors.sampling.is_mapped, 1, point.abs().where(point != 0, 1))
        if isinstance(module, Wide) and moments.targets is not None:
            self.sizes = self.sizes.where(self._priors.sampling.is_mapped, moments.target_variance**0.5 or 1.0)
        return point

    @torch.no_grad()
    def assign(self, point: Tensor) -> None:
        values = self._priors.constrain(point[None])[0][0]
        for parameter in self._slices:
            parameter.value.copy_(values[parameter.span].view_as(parameter.value))

    def value_and_grad(
        self, point: Tensor, operator: CurvatureOperator, quadratic: LocalQuadratic
    ) -> tuple[float, Tensor]:
        """Return the log hyperprior, and the gradient of that plus the log evidence.

        The network must hold `point`, and `quadratic` must be at w_MAP, where E is stationary in the weights.
        """
        for tensor in self._tensors:
            tensor.requires_grad_(True)
        try:
            by_values = evidence_gradient(operator, quadratic, self._tensors)
        finally:
            for tensor in self._tensors:
                tensor.requires_grad_(False)
        point = point.detach().requires_grad_()
        values, log_det = self._priors.constrain(point[None])
        log_prior = (self._priors.log_prob(values) + log_det)[0]
        (gradient,) = torch.autograd.grad(values[0] @ by_values + log_prior, point)
        return float(log_prior.detach()), gradient


def evidence_gradient(operator: CurvatureOperator, quadratic: LocalQuadratic, tensors: list[Tensor]) -> Tensor:
    """Return the log evidence's gradient by the network's `tensors` (Immer et al. 2021).

    The gradient of ln det A is that of tr(A^-1 beta H) with A^-1 held fixed, so no factorisation is differentiated.
    How H changes through w_MAP and through the likelihood's curvature is left out. For a linear model with Gaussian
    noise it does not change, and the gradient is exact.
    """
    model = quadratic.model
    weights = model.weights

    def term(batch: Batch) -> list[Tensor]:
        terms = terms_of(model.likelihood, batch.y)

        def hessian_sqrt(output: Tensor) -> HessianSqrt:
            return quadratic.curvature_type.hessian_sqrt(terms, output)

        output, jacobian = quadratic.curvature.jacobians(weights, batch.x, hessian_sqrt, create_graph=True)
        variances = quadratic.precision.output_covariance(jacobian, 1).reshape(-1, len(quadratic.curvature_scale))
        log_likelihood = terms.log_prob(output).sum(dtype=torch.float64)
        objective = log_likelihood - variances.sum(0).double() @ quadratic.curvature_scale / 2
        if not objective.requires_grad:
            raise ValueError("No gradient reaches the parameters that learn= names. Name some that the network uses.")
        gradients = torch.autograd.grad(objective, tensors, materialize_grads=True)
        return [torch.cat([gradient.flatten() for gradient in gradients]).double()]

    problem = operator.problem
    row_numel = (
        2 * operator.n_directions * (quadratic.precision.numel_per_output + operator.jacobian_numel.per_direction)
    )
    return problem.sum(term, copies=2 + row_numel // problem.row_numel)[0]
