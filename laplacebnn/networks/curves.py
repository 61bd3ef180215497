"""A formula at many vectors of weights, each with inputs of its own, in as few calls as the function allows."""

from abc import ABC, abstractmethod

import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.core.autograd import gradient_of, inner_product
from laplacebnn.core.checks import ignore_vmap_warning, nearby
from laplacebnn.data.inputs import Inputs, map_inputs, take_rows, tensors_of
from laplacebnn.likelihoods.general.hessian_sqrt import IdentitySqrt
from laplacebnn.networks.differences import central_differences
from laplacebnn.networks.formula import FormulaNetwork
from laplacebnn.networks.network import without_zero_parameters


class Curves(ABC):
    """Runs a formula at `weights` [b, P] on inputs `x` [b, n, ...]. A curve has M outputs in all, on its n points."""

    #: Whether many curves cost far less than as many calls.
    is_vectorised = True

    def __init__(self, network: FormulaNetwork) -> None:
        self.network = network

    @abstractmethod
    def outputs(self, weights: ndarray, x: Inputs) -> Tensor:
        """Return the outputs [b, M]."""

    @abstractmethod
    def linearise(self, weights: ndarray, x: Inputs) -> Tensor:
        """Return [P + 1, b, M]: the outputs' derivative by each weight, and then the outputs."""

    def mended(self, weights: ndarray, x: Inputs) -> Tensor:
        """Return `linearise` with differences in the place of any NaN, as autograd gives for (x / a) ** b at x = 0."""
        found = self.linearise(weights, x)
        return found if self.network.uses_numpy else found.where(found.isfinite(), self._by_differences(weights, x))

    @torch.no_grad()
    def _by_differences(self, weights: ndarray, x: Inputs) -> Tensor:
        def function(points: ndarray, owners: ndarray) -> ndarray:
            return self.outputs(points, take_rows(x, self._tensor(owners))).cpu().numpy()

        outputs = self.outputs(weights, x)
        slopes = central_differences(function, weights, outputs.cpu().numpy())
        return torch.cat([self._tensor(slopes.transpose(1, 0, 2)), outputs[None]])

    def _tensor(self, array: ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.network.device)


class OneByOne(Curves):
    """For any function."""

    is_vectorised = False

    def outputs(self, weights: ndarray, x: Inputs) -> Tensor:
        return torch.stack([self.network(*curve).flatten() for curve in self._each(weights, x)])

    def linearise(self, weights: ndarray, x: Inputs) -> Tensor:
        pairs = (self.network.jacobian(*curve, IdentitySqrt) for curve in self._each(weights, x))
        return torch.stack([torch.cat([jacobian.flatten(0, 1).T, output.view(1, -1)]) for output, jacobian in pairs], 1)

    def _each(self, weights: ndarray, x: Inputs) -> list[tuple[Tensor, Inputs]]:
        return [(own, take_rows(x, index)) for index, own in enumerate(self._tensor(weights.copy()))]


class AsRows(Curves):
    """For a formula that `broadcasts`: the points of all the curves are the rows of one call."""

    def outputs(self, weights: ndarray, x: Inputs) -> Tensor:
        outputs = self.network.at_rows(*self._rows(weights, x)).reshape(len(weights), -1)
        return self._tensor(outputs) if self.network.uses_numpy else outputs

    def linearise(self, weights: ndarray, x: Inputs) -> Tensor:
        if self.network.uses_numpy:
            return self._by_differences(weights, x)
        return self.network.linearise_rows(*self._rows(weights, x)).view(weights.shape[1] + 1, len(weights), -1)

    def _rows(self, weights: ndarray, x: Inputs) -> tuple[list[Tensor], Inputs]:
        values = self.network.by_point(weights, tensors_of(x)[0].shape[1])
        return values, map_inputs(lambda tensor: tensor.flatten(0, 1), x)


class ByVmap(Curves):
    """For a torch function with vector parameters or several outputs, or whose points affect each other."""

    def outputs(self, weights: ndarray, x: Inputs) -> Tensor:
        return self._mapped(self._tensor(weights.copy()), x)

    def _mapped(self, weights: Tensor, x: Inputs) -> Tensor:
        with ignore_vmap_warning():
            return torch.func.vmap(self.network)(weights, x).flatten(1)

    @torch.enable_grad()
    def linearise(self, weights: ndarray, x: Inputs) -> Tensor:
        # J'u is linear in u, so its derivative by u gives J. The curves share nothing, so one pass serves them all.
        variable = self._tensor(weights.copy()).requires_grad_()
        outputs = self._mapped(variable, x)
        cotangent = torch.zeros_like(outputs, requires_grad=True)
        products = gradient_of(inner_product(outputs, cotangent), variable, create_graph=True)
        return torch.stack([*(gradient_of(product, cotangent) for product in products.sum(0)), outputs.detach()])


def quickest_curves(network: FormulaNetwork, weights: Tensor, x: Inputs, are_many: bool) -> Curves:
    """Return the quickest way that agrees with `OneByOne` near `weights` [P], on one curve's inputs x [n, ...].

    Trying vmap is worth its time only if the curves `are_many`.
    """
    if network.broadcasts:
        return AsRows(network)
    slow = OneByOne(network)
    if network.uses_numpy or not are_many:
        return slow
    quick = ByVmap(network)
    trial = nearby(without_zero_parameters(network, weights)).cpu().numpy()
    copies = map_inputs(lambda tensor: tensor.expand(len(trial), *tensor.shape), x)
    try:
        found, expected = quick.mended(trial, copies), slow.mended(trial, copies)
    except Exception:  # vmap can fail in many ways
        return slow
    tolerance = 1e-7 * expected.abs().amax(2, keepdim=True)
    return quick if found.shape == expected.shape and ((found - expected).abs() <= tolerance).all() else slow
