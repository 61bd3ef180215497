"""A network's output on one batch, with the products of its Jacobian J by the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from laplacebnn.core.autograd import gradient_of, inner_product
from laplacebnn.core.checks import fixed_direction, fixed_noise


class Pass(ABC):
    """One run of a network on n rows. At S vectors of weights, every shape has a first axis of length S too.

    J is d output / d w, for the P free weights w.

    Attributes
    ----------
    output : Tensor [n, ...]
    """

    output: Tensor

    @abstractmethod
    def vjp(self, cotangent: Tensor) -> Tensor:
        """Return J'u [P], for u in the shape of the output."""

    @abstractmethod
    def jvp(self, vector: Tensor) -> Tensor:
        """Return J v in the shape of the output, for v [P]."""

    def held(self) -> AbstractContextManager[None]:
        """Return a context in which many products are quicker. Nothing else may run the network inside it."""
        return nullcontext()


class LayeredPass(Pass):
    """A pass that is written out layer by layer, and so can give what a linear layer's block of J is made of."""

    @abstractmethod
    def last_layer(self) -> tuple[nn.Module, Tensor]:
        """Return the module that gave the output, and its input [n, I]."""

    @abstractmethod
    def vjp_below_last_layer(self, cotangent: Tensor) -> Tensor:
        """Return `vjp` of the last layer's input, for u [n, I], by the weights of the layers below it."""

    @abstractmethod
    def layer_gradients(self, directions: Tensor) -> dict[nn.Module, tuple[Tensor, Tensor]]:
        """Return the input [n, I] of each linear layer with free weights, and the gradients [n, K, O] at its output.

        They are the gradients of each row's outputs along its `directions` [n, K, C], at one vector of weights.
        """


class AutogradPass(Pass):
    """Any function of the weights, by reverse mode alone. Forward mode is silently wrong on padded embeddings.

    Parameters
    ----------
    function : callable
        Maps the weights to the output.
    weights : Tensor
    create_graph : bool
        Whether the output and the products can be differentiated by the inputs.
    during_backward : callable, optional
        Maps the weights to a context that each backward pass runs in, since a checkpointed block reads them again.
    """

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        weights: Tensor,
        create_graph: bool = False,
        during_backward: Callable[[Tensor], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._weights = weights.detach().requires_grad_()
        self._create_graph = create_graph
        self._during_backward = during_backward
        with torch.enable_grad():
            self._output = function(self._weights)
        self.output = self._output if create_graph else self._output.detach()

    @contextmanager
    def held(self) -> Iterator[None]:
        during_backward = self._during_backward
        with during_backward(self._weights):
            self._during_backward = nullcontext
            try:
                yield
            finally:
                self._during_backward = during_backward

    @torch.enable_grad()
    def vjp(self, cotangent: Tensor) -> Tensor:
        product = inner_product(self._output, cotangent)
        with self._during_backward(self._weights):
            if self._create_graph or not product.requires_grad:
                return gradient_of(product, self._weights, create_graph=True)
            self._weights.grad = None  # left by the last product, or by a backward() in the forward pass
            product.backward(retain_graph=True)  # a reentrant checkpoint refuses autograd.grad
        return torch.zeros_like(self._weights) if self._weights.grad is None else self._weights.grad

    @cached_property
    def _linear_vjp(self) -> tuple[Tensor, Tensor]:
        """u, and J'u with its graph. J'u is linear in u, so its derivative by u gives J v."""
        cotangent = torch.zeros_like(self._output, requires_grad=True)
        with self._during_backward(self._weights):
            return cotangent, gradient_of(inner_product(self._output, cotangent), self._weights, create_graph=True)

    @torch.enable_grad()
    def jvp(self, vector: Tensor) -> Tensor:
        cotangent, vjp = self._linear_vjp
        return gradient_of(vjp.dot(vector.to(vjp)), cotangent, create_graph=self._create_graph)

    def check_jvp(self, vector: Tensor) -> None:
        """Refuse a J v that does not give the u'J v of the backward pass, to 2% of its typical size."""
        tangent = self.jvp(vector).detach()
        u = fixed_noise(tangent, *tangent.shape)
        expected = self.vjp(u).detach() @ vector.to(u)
        if (inner_product(tangent, u) - expected).abs() > 0.02 * (tangent.norm() + expected.abs() / 100):
            raise ValueError(
                "The network has a custom backward pass with no derivative, which the error bars of so many "
                "outputs need. Predict by sampled weights, with samples=."
            )

    @torch.enable_grad()
    def columns(self) -> Iterator[Tensor]:
        """Yield the derivative of the output by each weight in turn."""
        cotangent, vjp = self._linear_vjp
        for entry in vjp:
            yield gradient_of(entry, cotangent, create_graph=self._create_graph)

    @torch.enable_grad()
    def jacobian(self, directions: Tensor, rows: Tensor) -> Tensor:
        """Return the Jacobian [r, K, P] of r of the `rows`, along their `directions` [r, K, C].

        The rows may affect each other. So each direction of each takes a whole backward pass, or each weight one.
        """
        if len(self._weights) < directions.shape[:2].numel() / 2:
            self.check_jvp(fixed_direction(self._weights))
            return torch.cat([directions @ column.flatten(1)[rows, :, None] for column in self.columns()], 2)
        projected = (directions @ self._output.flatten(1)[rows, :, None]).flatten()
        with self._during_backward(self._weights):
            gradients = [gradient_of(entry, self._weights, create_graph=self._create_graph) for entry in projected]
        return torch.stack(gradients).view(*directions.shape[:2], -1)
