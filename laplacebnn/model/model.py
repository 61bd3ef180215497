"""A network, a likelihood and a prior: the one description on which every inference method runs."""

import copy
import dataclasses
import glob
import math
from collections.abc import Collection
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from laplacebnn.core.devices import copy_to_device
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.saving.serialize import PickleOnly, State, UserCode
from laplacebnn.core.torch_compat import own_parameters
from laplacebnn.data.graphs import Graph
from laplacebnn.data.inputs import Inputs, as_tensor, check_finite, map_inputs, tensors_of
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.likelihoods.general.state import likelihood_state, restore_likelihood
from laplacebnn.likelihoods.noise import DEFAULT_BETA, as_noise, has_default_beta, needs_sigma
from laplacebnn.model.base import BaseModel
from laplacebnn.networks.formula import FormulaNetwork, as_network
from laplacebnn.networks.last_layer import last_registered_layer, last_run_layers
from laplacebnn.networks.network import Network, copy_module
from laplacebnn.networks.state import network_state, restore_network
from laplacebnn.networks.subsets import (
    FreeEntries,
    MostUncertain,
    as_free,
    free_entries,
    kept_indices,
    matching_parameters,
)
from laplacebnn.priors.named import NamedPriors, entry_names, priors_from_state, priors_to_state
from laplacebnn.priors.prior import Groups, Prior, find_groups, find_mean, find_named


class _LastLayerGuess(NamedTuple):
    """Until data shows which layer runs last, "last_layer" is taken to be the one that was registered last."""

    unrestricted: "Model"
    #: False once the user has restricted the guessed layer further, which a correction would undo.
    can_correct: bool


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

    kind = "model"
    has_predictive = True
    likelihood: Likelihood
    prior: Prior
    #: The degrees of freedom of beta, if it is an estimate whose uncertainty VI, SVGD and HMC are to allow for.
    noise_dof = math.inf
    #: A subset of the weights that only the data can choose.
    pending_subset: MostUncertain | None = None

    @differentiable()
    def __init__(self, network: nn.Module, likelihood: Likelihood | None = None, prior: Prior | None = None):
        self.likelihood = Gaussian() if likelihood is None else likelihood
        self.prior = Prior() if prior is None else prior
        _check_type("network", network, nn.Module, "lb.mlp(8, (50,), 1)")
        _check_type("likelihood", self.likelihood, Likelihood, "lb.Gaussian() or lb.Categorical()")
        _check_type("prior", self.prior, Prior, "lb.Prior(alpha=1.0)")
        #: Whether the network came in a DistributedDataParallel, under which rank 0's buffers stand for all.
        self.replicated = isinstance(network, DistributedDataParallel) and network.broadcast_buffers
        self._function = as_network(copy_module(network)).with_classes_last(self.likelihood.class_dim or -1)
        self._columns: tuple[str, ...] | None = None
        self._example: Inputs | None = None
        self._guess: _LastLayerGuess | None = None
        self._lay_out_prior()
        if self._named is not None:
            self._named.check_start(self._weights)

    def _lay_out_prior(self) -> None:
        """Find each weight's group and prior mean, or its named prior."""
        named = find_named(self.prior.parameters, self._function)
        self._named = NamedPriors(named, self.dim) if named else None
        self._grouping = find_groups(self.prior.groups, self._function, named)
        self._mean = find_mean(self.prior.mean, self._function)
        self._check_alpha()

    def _check_alpha(self) -> None:
        alpha = self.prior.alpha
        if isinstance(alpha, tuple) and len(alpha) not in (1, len(self.groups)):
            raise ValueError(
                f"alpha has {len(alpha)} values, but the prior has {len(self.groups)} groups: "
                f"{', '.join(self.groups)}. Give one alpha, or one per group."
            )

    @cached_property
    def _weights(self) -> Tensor:
        return self._function.starting_weights()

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
        alpha = self.prior.alpha
        if isinstance(alpha, float):
            return torch.full((len(self.groups),), alpha, dtype=torch.float64, device=self.device)
        return torch.tensor(alpha, dtype=torch.float64, device=self.device).expand(len(self.groups)).clone()

    @property
    def beta(self) -> float | Tensor | None:
        """The noise precision: a number, one per output, or None where the likelihood has none."""
        if not self.likelihood.has_beta:
            return math.inf if needs_sigma(self.likelihood) else None
        betas = self.betas
        return betas if len(betas) > 1 else float(betas)

    def to_module(self) -> nn.Module:
        """Return a copy of the network, in eval mode, that holds this model's weights."""
        return self._function.to_module(self._weights)

    def by_name(self, vector: Tensor) -> dict[str, Tensor]:
        """Split vectors [..., P] by parameter name. Each has its parameter's shape, or is flat if only part is free."""
        named = {}
        for parameter in self._function.slices:
            piece = vector[..., parameter.span]
            if parameter.index is None:
                piece = piece.reshape(piece.shape[:-1] + parameter.value.shape)
            named[parameter.name] = piece
        return named

    def replace(
        self, *, weights: Any = None, alpha: Any = None, beta: Any = None, prior: Prior | None = None
    ) -> "Model":
        """Return a model like this one, with new values for the arguments that are given."""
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
        if alpha is not None and (self.groups or prior is not None or torch.as_tensor(alpha).numel()):
            if not (self.groups or prior):
                raise ValueError("Every parameter of this model has a prior of its own, so it has no alpha.")
            changes["prior"] = (prior or self.prior).with_alpha(alpha)
        if beta is not None:
            changes["likelihood"] = self.likelihood.with_hyperparameters({"beta": beta})
            changes["noise_dof"] = math.inf
        model = self._with(**changes)
        if prior is None:
            model._check_alpha()
        else:
            model._lay_out_prior()
        return model

    def with_likelihood(self, likelihood: Likelihood) -> "Model":
        """Return this model with the same kind of likelihood at other values of its parameters."""
        return self._with(likelihood=likelihood)

    def with_noise_dof(self, dof: float) -> "Model":
        return self._with(noise_dof=dof)

    def _with(self, **attributes: Any) -> "Model":
        """Return a shallow copy with these attributes, and without the cache that depends on them."""
        model = copy.copy(self)
        vars(model).pop("prior_precision", None)
        vars(model).update(attributes)
        return model

    # Subsets of the weights

    @differentiable()
    def restrict(self, subset: Any) -> "Model":
        """Return a model that infers only some of these weights, and fixes the others at their present values.

        Parameters
        ----------
        subset : "last_layer", one or several `fnmatch` patterns, indices into `weights`, a mask, or `MostUncertain`
            "last_layer" is the last layer with a weight matrix to act on each output. Until a fit has run the
            network, it is taken to be the one that was registered last.
        """
        if self.pending_subset is not None:
            raise ValueError("MostUncertain chooses among the weights at the fit, so restrict the model to it last.")
        if isinstance(subset, MostUncertain):
            if self._named is not None or subset.n > self.dim:
                raise ValueError(f"{subset} needs that many weights, with no named prior. The model has {self.dim:,}.")
            return self._with(pending_subset=subset)
        if isinstance(subset, str) and subset == "last_layer":
            if self._guess is not None:
                return self
            model = self._restricted(last_registered_layer(self._function))
            model._guess = _LastLayerGuess(self, can_correct=True)
            return model
        model = self._restricted(free_entries(self._function, subset))
        if self._guess is not None:
            model._guess = self._guess._replace(can_correct=False)
        return model

    def without_pending_subset(self) -> "Model":
        return self._with(pending_subset=None)

    def with_own_module(self, frozen: Collection[str]) -> "Model":
        """Return this model on a copy of its module that nothing else holds, without these parameters as weights."""
        free = as_free([parameter for parameter in self._function.slices if parameter.name not in frozen])
        return self._restricted(free, shares_module=False)

    def _has_new_weights(self) -> bool:
        """Return whether `replace` has set weights that differ from those in the module."""
        return "_weights" in vars(self) and not torch.equal(self._weights, self._function.starting_weights())

    def _restricted(self, free: FreeEntries, shares_module: bool = True) -> "Model":
        shares_module = shares_module and not self._has_new_weights()
        network = self._function.with_free(free) if shares_module else as_network(self.to_module(), free)
        model = self._with(
            _function=network.with_classes_last(self._function.class_dim),
            _weights=network.starting_weights(),
            prior=self._prior_of_subset(network),
            _guess=None,
        )
        model._lay_out_prior()
        return model

    def _prior_of_subset(self, subset: Network) -> Prior:
        """Return the prior under which the free weights of `subset` keep their precisions and means."""
        kept = kept_indices(self._function, subset)
        groups = self.prior.groups
        free = {parameter.name for parameter in subset.slices}
        named = {
            p.name: prior for p, prior in find_named(self.prior.parameters, self._function).items() if p.name in free
        }
        if not isinstance(groups, str):
            free -= set(named)
            patterns = {
                group: [
                    glob.escape(p.name) for p in matching_parameters(self._function.slices, wanted) if p.name in free
                ]
                for group, wanted in groups.items()
            }
            groups = {group: names for group, names in patterns.items() if names}
        alpha = self.prior.alpha
        if isinstance(alpha, tuple):
            grouping = find_groups(groups, subset, find_named(named, subset))
            by_group = self.alpha.new_empty(len(grouping.names) + 1)
            alpha = by_group.index_copy_(0, grouping.index, self.prior_precision[kept])[:-1].tolist() or 1.0
        return Prior(alpha, groups=groups, mean=0.0 if self._mean is None else self._mean[kept], parameters=named)

    def with_last_layer_confirmed(self, example_inputs: Inputs) -> "Model":
        """Run the network to see which layer is last, and return this model with "last_layer" meaning that one."""
        if self._guess is None:
            return self
        unrestricted = self._guess.unrestricted.for_inputs(example_inputs, self.columns)
        guessed = last_registered_layer(unrestricted.function)
        found = last_run_layers(unrestricted.function, example_inputs)
        if set(found) == set(guessed):
            return self._with(_guess=None)
        if not self._guess.can_correct or self._has_new_weights():
            raise ValueError(f"The last layer turns out to be {', '.join(found)}. Restrict the model to those names.")
        # Carry over whatever the user has changed since the guess.
        as_guessed = unrestricted._restricted(guessed)
        model = unrestricted._restricted(found)._with(likelihood=self.likelihood)
        same_mean = torch.equal(self.offset(self._weights), as_guessed.offset(self._weights))
        if not same_mean or self.prior.groups != as_guessed.prior.groups:
            return model.replace(prior=self.prior)
        if self.prior.alpha != as_guessed.prior.alpha:
            return model.replace(alpha=self.prior.alpha)
        return model

    # What the inference methods use

    @property
    def dim(self) -> int:
        return self._function.size

    @property
    def dtype(self) -> torch.dtype:
        return self._function.dtype

    @property
    def function(self) -> Network:
        """The network as a function of the weight vector."""
        return self._function

    @property
    def grouping(self) -> Groups:
        """The prior group of each weight."""
        return self._grouping

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The column names of the data frame that the model was fitted on, if it was."""
        return self._columns

    @property
    def example(self) -> Inputs | None:
        """Inputs with no rows, of the shapes and dtypes that the model was fitted on."""
        return self._example

    @cached_property
    def prior_precision(self) -> Tensor:
        """The alpha of each weight, [P]. It is 0 where there is a named prior."""
        if self._named is not None:
            return functional.pad(self.alpha, (0, 1))[self._grouping.index]
        if len(self.groups) == 1:
            return self.alpha.expand(self.dim)
        return self.alpha[self._grouping.index]

    @property
    def betas(self) -> Tensor:
        """The betas as a tensor [n_betas], or a single 1 where the likelihood has none."""
        return self.likelihood.betas(self.device)

    def offset(self, weights: Tensor) -> Tensor:
        """Return weights [..., P] minus the prior's mean."""
        return weights if self._mean is None else weights - self._mean

    def at_point(self, point: Tensor) -> Any:
        return self.replace(weights=self.constrain(point[None])[0][0])

    def for_inputs(self, x: Inputs, columns: tuple[str, ...] | None) -> "Model":
        """Return this model with what the training inputs show: that they are a graph, or how a formula behaves."""
        if not self._function.is_formula:
            network = self._function.for_inputs(self._weights, x)
            return self if network is self._function else self._with(_function=network)
        for tensor in tensors_of(x):
            check_finite(tensor, "x", 0, columns)
        return self._with(_function=self._function.for_inputs(self._weights, x))

    def bind(self, likelihood: Likelihood, columns: tuple[str, ...] | None, x: Inputs) -> "Model":
        """Return this model with the likelihood, column names and input shapes that its data showed."""
        return self._with(
            likelihood=likelihood,
            _function=self._function.with_classes_last(likelihood.class_dim or -1),
            _columns=columns or self._columns,
            _example=None
            if isinstance(x, Graph)
            else map_inputs(lambda tensor: tensor.new_empty(0, *tensor.shape[1:]), x),
        )

    def copies_on(self, device: torch.device) -> dict[int, Any]:
        return self._function.copies_on(device)

    def with_buffers(self, buffers: list[Tensor]) -> "Model":
        """Return a model whose network has these values in its buffers."""
        if not buffers:
            return self
        model = copy_to_device(self, self.device, self.copies_on(self.device))
        for own, given in zip(model.function.module.buffers(), buffers):
            own.copy_(given)
        return model

    @property
    def description(self) -> str:
        article = "the curve" if self._function.is_formula else "a"
        return f"{article} {self._function.name} with a {type(self.likelihood).__name__} likelihood"

    def __repr__(self) -> str:
        groups = "1 group" if len(self.groups) == 1 else f"{len(self.groups)} groups"
        parts = [self._function.name]
        if self.groups:
            parts.append(f"{self.dim if self._named is None else len(self._named.others):,} weights in {groups}")
        if self._named is not None:
            parts.append(f"parameters {[prior.name for prior in self._named.priors]}")
        return f"Model({', '.join(parts)}, {self.likelihood!r})"

    # Named parameters

    @property
    def named_priors(self) -> NamedPriors | None:
        return self._named

    @property
    def has_named_parameters(self) -> bool:  # type: ignore[override]
        return self._named is not None

    @property
    def why_no_evidence(self) -> str | None:  # type: ignore[override]
        if self._named is None or not self._named.improper:
            return None
        names = ", ".join(map(repr, self._named.improper))
        return f"The evidence is undefined under the flat prior of {names}. Give a distribution, or two bounds."

    @property
    def uses_numpy(self) -> bool:  # type: ignore[override]
        return isinstance(self._function, FormulaNetwork) and self._function.module.uses_numpy

    @property
    def entry_names(self) -> list[str]:
        shapes = {name: piece.shape for name, piece in self.by_name(self._weights).items()}
        return [entry for name, shape in shapes.items() for entry in entry_names(name, shape)]

    @property
    def point_order(self) -> list[int]:
        if self._named is None or self.is_unconstrained:
            return list(range(self.dim))
        return torch.cat([self._named.others, self._named.indices[self._named.sampling.positions]]).tolist()

    @property
    def point_names(self) -> list[str]:
        names = self.entry_names
        if self._named is None or self.is_unconstrained:
            return names
        order = torch.cat([self._named.others, self._named.indices[self._named.sampling.positions]])
        return [names[index] for index in order.tolist()]

    def named_values(self, values: Tensor) -> dict[str, Tensor]:
        if self._named is None:
            raise ValueError(
                "This model has no named parameters. Name some with lb.Prior(parameters=), or use std() or sample() "
                "for a network's weights."
            )
        return self.of_named_entries(values[:, self._named.indices])

    def of_named_entries(self, entries: Tensor) -> dict[str, Tensor]:
        """Split the named parameters' entries [S, K] by name. A formula's fixed parameters are among the results."""
        assert self._named is not None
        values = self._named.by_name(entries)
        if not self._function.is_formula:
            return values
        with self._function.use_weights(self._weights):
            everything = dict(own_parameters(self._function.module))
        return {name: values.get(name, own.expand(len(entries), *own.shape)) for name, own in everything.items()}

    @property
    def is_unconstrained(self) -> bool:
        return self._named is None or self._named.sampling.is_identity

    @property
    def unconstrained_dim(self) -> int:
        return self.dim if self._named is None else len(self._named.others) + self._named.sampling.size

    def has_same_points(self, other: BaseModel) -> bool:
        # A Laplace posterior's covariance is that of the weights, whatever their ranges.
        return self.is_unconstrained and other.is_unconstrained

    def constrain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if self._named is None or self.is_unconstrained:
            return super().constrain(points)
        return self._named.constrain(points)

    def unconstrain(self, values: Tensor) -> tuple[Tensor, Tensor]:
        if self._named is None or self.is_unconstrained:
            return super().unconstrain(values)
        return self._named.unconstrain(values)

    # Saving

    def to_state(self) -> State:
        state = super().to_state() | network_state(self._function, self._weights, self._example)
        state |= likelihood_state(self.likelihood)
        state |= {"prior": self.prior, "columns": self._columns, "replicated": PickleOnly(self.replicated)}
        if self.pending_subset is not None:
            state["pending_subset"] = self.pending_subset
        if self._function.rows_interact:
            state["rows_interact"] = True
        if self.prior.parameters:
            state["prior"] = dataclasses.replace(self.prior, parameters=None)
            state["named"] = {
                "priors": priors_to_state(self.prior.parameters),
                "noise_dof": self.noise_dof,
                "default_beta": has_default_beta(self.likelihood),
            }
        if self._guess is not None:
            can_correct = self._guess.can_correct and not self._has_new_weights()
            state["guess"] = PickleOnly((self._guess.unrestricted.to_state(), can_correct))
        return state

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        model = object.__new__(cls)
        model._function = restore_network(state, user_code)
        likelihood = restore_likelihood(state, user_code)
        prior = state["prior"]
        if named := state.get("named"):
            prior = dataclasses.replace(prior, parameters=priors_from_state(named["priors"], user_code))
            likelihood = as_noise(likelihood).with_beta(DEFAULT_BETA) if named["default_beta"] else likelihood
            vars(model)["noise_dof"] = float(named["noise_dof"])
        vars(model)["pending_subset"] = state.get("pending_subset")
        model._function.rows_interact = state.get("rows_interact", False)
        model.likelihood = likelihood
        model.prior = prior
        model.replicated = state.get("replicated", False)
        model._columns = state["columns"]
        model._example = state["example"]
        model._guess = None
        if "guess" in state:
            unrestricted, can_correct = state["guess"]
            model._guess = _LastLayerGuess(Model.from_state(unrestricted, user_code), can_correct)
        model._lay_out_prior()
        return model


def _check_type(name: str, value: Any, expected: type, example: str) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__} such as {example}, but it is {value!r}.")
