"""One description of a problem, on which any inference method runs."""

import copy
import glob
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from laplacebnn.core.devices import moved
from laplacebnn.core.runtime import differentiable
from laplacebnn.data.inputs import Inputs, as_tensor, check_finite, map_inputs
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.gaussian import Gaussian, NoiseLikelihood
from laplacebnn.model.base import BaseModel
from laplacebnn.model.last_layer import last_registered_layer, last_run_layers
from laplacebnn.model.network import Network, copy_module
from laplacebnn.model.prior import Groups, Prior, find_groups, find_mean, matching
from laplacebnn.model.subsets import Free, free_entries, kept_places


class Model(BaseModel):
    """A network, a likelihood and a prior.

    The model works on its own copy of the network, in eval mode, and infers the parameters that require grad.

    Parameters
    ----------
    network : torch.nn.Module
        Maps a batch of inputs to one row of outputs each; for classes, to logits.
    likelihood : Likelihood, default Gaussian()
    prior : Prior, default Prior()
    """

    likelihood: Likelihood
    prior: Prior
    has_predictive = True

    @differentiable()
    def __init__(self, network: nn.Module, likelihood: Likelihood | None = None, prior: Prior | None = None):
        likelihood = Gaussian() if likelihood is None else likelihood
        prior = Prior() if prior is None else prior
        for name, value, kind, example in (
            ("network", network, nn.Module, "lb.mlp(8, (50,), 1)"),
            ("likelihood", likelihood, Likelihood, "lb.Gaussian() or lb.Categorical()"),
            ("prior", prior, Prior, "lb.Prior(alpha=1.0)"),
        ):
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be a {kind.__name__} such as {example}, but it is {value!r}.")
        self.likelihood, self.prior = likelihood, prior
        self._columns: tuple[str, ...] | None = None
        self._example: Inputs | None = None
        #: Whether the network came with the understanding that rank 0's buffers stand for all.
        self.replicated = isinstance(network, DistributedDataParallel) and network.broadcast_buffers
        self._function = Network(copy_module(network)).with_classes_last(getattr(likelihood, "class_dim", None) or -1)
        #: Until data shows which layer runs last: the model before `restrict`, and the prior that it left, or
        #: None if the guess has been restricted further.
        self._unsettled: tuple[Model, Prior | None] | None = None
        self._lay_out_prior()

    def _lay_out_prior(self) -> None:
        self._grouping = find_groups(self.prior.groups, self._function)
        self._mean = find_mean(self.prior.mean, self._function)
        self._check_alpha()

    @cached_property
    def _weights(self) -> Tensor:
        return self._function.starting_weights()

    def _check_alpha(self) -> None:
        alpha = self.prior.alpha
        if isinstance(alpha, tuple) and len(alpha) not in (1, len(self.groups)):
            raise ValueError(
                f"alpha has {len(alpha)} values, but the prior has {len(self.groups)} groups: "
                f"{', '.join(self.groups)}. Give one alpha, or one per group."
            )

    @property
    def weights(self) -> Tensor:
        """The free weights as one vector [P], in the order of `named_parameters()`."""
        return self._weights.clone()

    @property
    def network(self) -> nn.Module:
        """The same as `to_module()`."""
        return self.to_module()

    @property
    def device(self) -> torch.device:
        return self._function.device

    @property
    def groups(self) -> tuple[str, ...]:
        """The names of the prior's groups."""
        return self._grouping.names

    @property
    def alpha(self) -> Tensor:
        """The prior precision of each group."""
        alpha = torch.tensor(self.prior.alpha, dtype=torch.float64, device=self._function.device)
        return alpha.expand(len(self.groups)).clone()

    @property
    def beta(self) -> float | Tensor | None:
        """The noise precision: a number, one per output, or None where the likelihood has none."""
        if not isinstance(self.likelihood, NoiseLikelihood):
            return None
        return self.betas if self.likelihood.parts > 1 else self.likelihood.beta

    def to_module(self) -> nn.Module:
        """A copy of the network, in eval mode, that holds this model's weights."""
        return self._function.to_module(self._weights)

    def by_name(self, vector: Tensor) -> dict[str, Tensor]:
        """Split vectors [..., P] by parameter, each in its own shape, or flat if only part of it is free."""
        named = {}
        for slot in self._function.slices:
            piece = vector[..., slot.span]
            named[slot.name] = piece.reshape(piece.shape[:-1] + slot.value.shape) if slot.index is None else piece
        return named

    @differentiable()
    def restrict(self, subset: Any) -> "Model":
        """A model that infers only some of these weights, and fixes the others at their present values.

        Parameters
        ----------
        subset : "last_layer", one or several `fnmatch` patterns, indices into `weights`, or a boolean mask over it
            "last_layer" is the last layer with a weight matrix to act on each output. Until a fit has run the
            network, it is taken to be the one that was registered last.
        """
        if not (isinstance(subset, str) and subset == "last_layer"):
            model = self._restricted(free_entries(self._function, subset))
            model._unsettled = self._unsettled and (self._unsettled[0], None)
            return model
        if self._unsettled is not None:
            return self
        model = self._restricted(last_registered_layer(self._function))
        model._unsettled = self, model.prior
        return model

    def _has_moved(self) -> bool:
        return "_weights" in vars(self) and not torch.equal(self._weights, self._function.starting_weights())

    def _restricted(self, free: Free) -> "Model":
        wide, prior = self._function, self.prior
        narrow = Network(self.to_module(), free) if self._has_moved() else wide.with_free(free)
        places, groups = kept_places(wide, narrow), prior.groups
        if not isinstance(groups, str):
            members = {name: matching(wide.slices, patterns) for name, patterns in groups.items()}
            kept = {name: [glob.escape(s.name) for s in slots if s.name in free] for name, slots in members.items()}
            groups = {name: patterns for name, patterns in kept.items() if patterns}
        alpha = prior.alpha
        if isinstance(alpha, tuple):
            grouping = find_groups(groups, narrow)
            alpha = self.alpha.new_empty(len(grouping.names)).index_copy_(
                0, grouping.index, self.prior_precision[places]
            )
        prior = Prior(alpha, groups=groups, mean=0.0 if self._mean is None else self._mean[places])
        function = narrow.with_classes_last(wide.class_dim)
        model = self._changed(_function=function, _weights=narrow.starting_weights(), prior=prior, _unsettled=None)
        model._lay_out_prior()
        return model

    def replace(
        self, *, weights: Any = None, alpha: Any = None, beta: Any = None, prior: Prior | None = None
    ) -> "Model":
        """A model like this one, with other values of those that are given."""
        changes: dict[str, Any] = {}
        if weights is not None:
            weights = as_tensor(weights, "weights").detach().to(self._weights, copy=True)
            if weights.shape != self._weights.shape:
                raise ValueError(f"weights must have shape ({len(self._weights)},), not {tuple(weights.shape)}.")
            check_finite(weights, "weights")
            changes["_weights"] = weights
        if prior is not None:
            if not isinstance(prior, Prior):
                raise TypeError(f"prior must be a lb.Prior, but it is {prior!r}.")
            changes["prior"] = prior
        if alpha is not None:
            changes["prior"] = (prior or self.prior).with_alpha(alpha)
        if beta is not None:
            if not isinstance(self.likelihood, NoiseLikelihood):
                raise ValueError(f"{self.likelihood!r} has no beta. Leave it out.")
            changes["likelihood"] = self.likelihood.with_beta(beta)
        model = self._changed(**changes)
        model._check_alpha() if prior is None else model._lay_out_prior()
        return model

    def _changed(self, **changes: Any) -> "Model":
        model = copy.copy(self)
        model.__dict__.pop("prior_precision", None)
        model.__dict__.update(changes)
        return model

    # The rest serves the inference methods.

    @property
    def dim(self) -> int:
        return self._function.size

    @property
    def dtype(self) -> torch.dtype:
        return self._function.dtype

    def at_point(self, point: Tensor) -> Any:
        return self.replace(weights=point)

    @property
    def function(self) -> Network:
        return self._function

    @property
    def grouping(self) -> Groups:
        return self._grouping

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The column names of the data frame that the model was fitted on, if it was."""
        return self._columns

    @property
    def example(self) -> Inputs | None:
        """Inputs with no rows, of the shapes and dtypes that the model was fitted on."""
        return self._example

    def settled(self, probe: Inputs) -> "Model":
        """This model, with "last_layer" confirmed or corrected by running the network."""
        if self._unsettled is None:
            return self
        whole, prior = self._unsettled
        free = last_run_layers(whole.function, probe)
        if set(free) == set(last_registered_layer(whole.function)):
            return self._changed(_unsettled=None)
        if prior is None or self._has_moved():
            raise ValueError(f"The last layer turns out to be {', '.join(free)}. Restrict the model to those names.")
        model = whole._restricted(free)._changed(likelihood=self.likelihood)
        if self.prior.mean is not prior.mean or self.prior.groups is not prior.groups:
            return model.replace(prior=self.prior)
        return model if self.prior.alpha == prior.alpha else model.replace(alpha=self.prior.alpha)

    def adapted(self, likelihood: Likelihood, columns: tuple[str, ...] | None, x: Inputs) -> "Model":
        """This model with what it learned from a first look at the data."""
        function = self._function.with_classes_last(getattr(likelihood, "class_dim", None) or -1)
        example = map_inputs(lambda tensor: tensor.new_empty(0, *tensor.shape[1:]), x)
        return self._changed(
            likelihood=likelihood, _function=function, _columns=columns or self._columns, _example=example
        )

    def copies_on(self, device: torch.device) -> dict[int, Any]:
        return self._function.copies_on(device)

    def with_buffers(self, buffers: list[Tensor]) -> "Model":
        model = moved(self, self.device, self.copies_on(self.device)) if buffers else self
        for own, given in zip(model.function.module.buffers(), buffers):
            own.copy_(given)
        return model

    def as_fitted(self, free: Free, class_dim: int, prior: Prior, columns: Any, example: Inputs | None) -> "Model":
        """A new model, with what a saved one had been restricted to and had learned from its data."""
        function = self._function.with_free(free).with_classes_last(class_dim)
        model = self._changed(_function=function, prior=prior, _columns=columns, _example=example)
        model._lay_out_prior()
        return model

    @cached_property
    def prior_precision(self) -> Tensor:
        """The prior precision of each weight, [P]."""
        return self.alpha.expand(self._function.size) if len(self.groups) == 1 else self.alpha[self._grouping.index]

    @property
    def betas(self) -> Tensor:
        return self.likelihood.scale(self._function.device)

    def offset(self, weights: Tensor) -> Tensor:
        """Weights [..., P] less the prior's mean."""
        return weights if self._mean is None else weights - self._mean

    @property
    def description(self) -> str:
        return f"a {type(self._function.module).__name__} with a {type(self.likelihood).__name__} likelihood"

    def __repr__(self) -> str:
        groups = "1 group" if len(self.groups) == 1 else f"{len(self.groups)} groups"
        network = type(self._function.module).__name__
        return f"Model({network}, {self._function.size:,} weights in {groups}, {self.likelihood!r})"
