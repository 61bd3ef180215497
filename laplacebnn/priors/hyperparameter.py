"""A quantity that the evidence chooses, and several of them as one unconstrained vector."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints
from torch.distributions.constraints import Constraint

from laplacebnn.core.autograd import gradient_of
from laplacebnn.priors.named import NamedPrior


class Hyperparameter(NamedTuple):
    """alpha, beta, a dispersion and a length scale alike.

    Attributes
    ----------
    value : Tensor
        In float64, of any shape.
    constraint : torch.distributions.constraints.Constraint
    hyperprior : Distribution, optional
        By default it is flat in the unconstrained coordinate, which for a positive value is its logarithm.
    """

    value: Tensor
    constraint: Constraint = constraints.positive
    hyperprior: Distribution | None = None

    @property
    def coordinate(self) -> Tensor:
        """The value on the whole real line: its logarithm, if it is positive."""
        return (
            self.value.log() if self.constraint is constraints.positive else biject_to(self.constraint).inv(self.value)
        )

    def moved(self, step: Tensor) -> Tensor:
        """Return the value whose `coordinate` is greater by `step`."""
        if self.constraint is constraints.positive:
            return self.value * step.exp()
        return biject_to(self.constraint)(self.coordinate + step)


class HyperparameterVector:
    """Hyperparameters as one point, in which a search has no bounds to keep.

    Attributes
    ----------
    start : Tensor [size]
    is_mapped : Tensor [size]
        Whether a coordinate differs from its value.
    """

    def __init__(self, hyperparameters: Mapping[str, Hyperparameter]) -> None:
        self._hyperparameters = hyperparameters
        self._transforms = {name: biject_to(own.constraint) for name, own in hyperparameters.items()}
        pieces = {name: self._transforms[name].inv(own.value) for name, own in hyperparameters.items()}
        self._shapes = {name: piece.shape for name, piece in pieces.items()}
        self.start = torch.cat([piece.flatten() for piece in pieces.values()])
        self.is_mapped = torch.zeros_like(self.start, dtype=torch.bool)
        for name, flags in self._pieces(self.is_mapped).items():
            flags.fill_(hyperparameters[name].constraint is not constraints.real)

    def _pieces(self, point: Tensor) -> dict[str, Tensor]:
        pieces = point.split([shape.numel() for shape in self._shapes.values()])
        return {name: piece.view(shape) for (name, shape), piece in zip(self._shapes.items(), pieces)}

    def values(self, point: Tensor) -> dict[str, Tensor]:
        """Return each hyperparameter's value at a point [size]."""
        return {name: self._transforms[name](piece) for name, piece in self._pieces(point).items()}

    @torch.enable_grad()
    def value_and_grad(self, point: Tensor, by_value: Mapping[str, Tensor]) -> tuple[float, Tensor]:
        """Return the log hyperprior of a point, and the gradient [size] of that plus the log evidence.

        `by_value` is the log evidence's gradient by each hyperparameter's value.
        """
        point = point.detach().requires_grad_()
        log_prior = point.new_zeros(())
        linear_evidence = point.new_zeros(())
        for name, piece in self._pieces(point).items():
            value = self._transforms[name](piece)
            linear_evidence = linear_evidence + (value * by_value[name]).sum()
            if (hyperprior := self._hyperparameters[name].hyperprior) is not None:
                log_det = self._transforms[name].log_abs_det_jacobian(piece, value)
                log_prior = log_prior + hyperprior.log_prob(value).sum() + log_det.sum()
        return float(log_prior.detach()), gradient_of(linear_evidence + log_prior, point)


def with_hyperprior(name: str, value: Tensor, prior: Distribution | None) -> Hyperparameter:
    """Return a parameter of a network as a hyperparameter, whose range is that of its prior."""
    value = value.detach().double().clone()
    own = NamedPrior(name, prior, value.shape, value.device)
    own.check_start(value)
    if own.distribution is None or not (own.low.isfinite() | own.high.isfinite()).any():
        return Hyperparameter(value, constraints.real, own.distribution)
    return Hyperparameter(value, own.distribution.support, own.distribution)
