"""Parameters of a network that the evidence learns as hyperparameters, and the evidence's gradient."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor

from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.likelihoods.noise import as_noise
from laplacebnn.model.data_checks import DataMoments
from laplacebnn.model.model import Model
from laplacebnn.networks.subsets import as_free
from laplacebnn.priors.hyperparameter import Hyperparameter, with_hyperprior
from laplacebnn.priors.prior import find_named


def learned_names(model: Model, patterns: Sequence[str] | None) -> list[str]:
    """Return the names of the parameters that match `Evidence(learn=)`, or for None the network's own choice."""
    if patterns is None:
        return list(model.defaults.learn)
    names = [name for name, _ in model.function.module.named_parameters()]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"learn={pattern!r} matches no parameter. They are: {', '.join(names)[:300]}.")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


class LearnedParameters:
    """The parameters of a network that `learn=` names. A named prior on one of them is its hyperprior.

    Attributes
    ----------
    model : Model
        The model, in which they are frozen. Its network is a private copy, which `assign` changes in place.
    tensors : dict of Tensor
        The parameters, by name.
    """

    def __init__(self, model: Model, names: list[str]) -> None:
        weights = [parameter for parameter in model.function.slices if parameter.name not in names]
        if model.function.has_few_weights or not weights:
            raise ValueError("learn= needs a network with other weights to infer. Leave some of them out of it.")
        self._priors = {own.name: prior for own, prior in find_named(model.prior.parameters, model.function).items()}
        self.model = model.with_free(as_free(weights), shares_module=False)
        self.tensors = {own.name: own.value for own in self.model.function.with_free(dict.fromkeys(names)).slices}

    def start_from(self, moments: DataMoments) -> dict[str, Hyperparameter]:
        """Return them as hyperparameters. A network whose `Defaults` have a `start` first suits them to the data."""
        priors = self._priors
        start = self.model.defaults.start
        if start is not None and moments.inputs is not None:
            y_mean = 0.0 if moments.targets is None else moments.targets.mean
            suited = start(self.model.function.module, moments.inputs.mean, moments.inputs.variance.sqrt(), y_mean)
            priors = suited | priors
        return {name: with_hyperprior(name, tensor, priors.get(name)) for name, tensor in self.tensors.items()}

    @torch.no_grad()
    def assign(self, values: Mapping[str, Tensor]) -> None:
        """Set each of the `tensors`, in place, to its entry of `values`."""
        for name, tensor in self.tensors.items():
            tensor.copy_(values[name])


def evidence_gradient(
    quadratic: LocalQuadratic, operator: CurvatureOperator, names: Collection[str], tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the log evidence's gradient by each hyperparameter, by name and in the shape of its value.

    By ln alpha it is (gamma - alpha w'w) / 2, and by ln beta (N - gamma - beta sum (y - t)^2) / 2 (PRML 3.89 and 3.94).

    Parameters
    ----------
    quadratic : LocalQuadratic
        The expansion at w_MAP, where E is stationary in the weights.
    operator : CurvatureOperator
        Has the training rows.
    names : collection of str
        Which of "alpha" and "beta" to differentiate by.
    tensors : mapping of Tensor
        The frozen parameters of the network to differentiate by.
    """
    model = quadratic.model
    gradients = {}
    if "alpha" in names:
        gradients["alpha"] = (quadratic.gamma / model.alpha - quadratic.squared_weights) / 2
    if "beta" in names:
        squares = as_noise(model.likelihood).sum_of_squares(quadratic.statistics)
        gradients["beta"] = ((quadratic.statistics.count - quadratic.gamma_by_beta) / model.betas - squares) / 2
    try:
        by_tensor = _by_network_tensors(operator, quadratic, [tensor.requires_grad_() for tensor in tensors.values()])
    finally:
        for tensor in tensors.values():
            tensor.requires_grad_(False)
    return gradients | dict(zip(tensors, by_tensor))


def _by_network_tensors(operator: CurvatureOperator, quadratic: LocalQuadratic, tensors: list[Tensor]) -> list[Tensor]:
    """Return the log evidence's gradient by the network's `tensors` (Immer et al. 2021).

    The gradient of ln det A is that of tr(A^-1 beta H) with A^-1 held fixed, so no factorisation is differentiated.
    How H changes through w_MAP and through the likelihood's curvature is left out. For a linear model with Gaussian
    noise it does not change, and the gradient is exact.
    """
    model = quadratic.model
    weights = model.weights

    def term(batch: Batch) -> list[Tensor]:
        terms = terms_of(model.likelihood, batch.y)
        directions = partial(quadratic.curvature_type.hessian_sqrt, terms)
        output, jacobian = quadratic.curvature.jacobians(weights, batch.x, directions, create_graph=True)
        variances = quadratic.precision.output_covariance(jacobian, 1).reshape(-1, len(quadratic.curvature_scale))
        log_likelihood = terms.log_prob(output).sum(dtype=torch.float64)
        objective = log_likelihood - variances.sum(0).double() @ quadratic.curvature_scale / 2
        if not objective.requires_grad:
            raise ValueError("No gradient reaches the parameters that learn= names. Name some that the network uses.")
        gradients = torch.autograd.grad(objective, tensors, materialize_grads=True)
        return [gradient.double().clone() for gradient in gradients]

    per_direction = quadratic.precision.numel_per_output + operator.jacobian_numel.per_direction
    row_numel = 2 * operator.n_directions * per_direction
    return operator.problem.sum(term, copies=2 + row_numel // operator.problem.row_numel)
