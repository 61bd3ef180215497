"""A network, a likelihood and a prior: the one description on which every inference method runs."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from laplacebnn.core.devices import CPU
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.saving.serialize import PickleOnly, State, UserCode
from laplacebnn.data.inputs import Inputs, as_tensor, check_finite
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates, constraint_of
from laplacebnn.likelihoods.general.state import likelihood_state, restore_likelihood
from laplacebnn.likelihoods.noise import DEFAULT_BETA, as_noise, has_default_beta, needs_sigma
from laplacebnn.model.base import BaseModel
from laplacebnn.networks.defaults import Defaults
from laplacebnn.networks.formula import as_network
from laplacebnn.networks.last_layer import last_registered_layer
from laplacebnn.networks.network import Network, copy_module
from laplacebnn.networks.perceptron import end_layers
from laplacebnn.networks.state import network_state, restore_network
from laplacebnn.networks.subsets import FreeEntries, MostUncertain, free_entries
from laplacebnn.networks.units import StandardisedNetwork, UnitMap, Units
from laplacebnn.priors.by_group import ByGroup
from laplacebnn.priors.gaussian import WeightPrior
from laplacebnn.priors.hyperparameter import Hyperparameter
from laplacebnn.priors.likelihood_prior import LikelihoodPrior
from laplacebnn.priors.named import NamedPrior, entry_names, priors_from_state, priors_to_state
from laplacebnn.priors.prior import DEFAULT_ALPHA, Prior
from laplacebnn.priors.product import lay_out, prior_of_subset


class LastLayerGuess(NamedTuple):
    """Until data shows which layer runs last, "last_layer" is taken to be the one that was registered last."""

    unrestricted: "Model"
    #: False once the user has restricted the guessed layer further or set its weights, which a correction would undo.
    can_correct: bool


class Model(BaseModel):
    """A network, a likelihood and a prior.

    The model works on its own copy of the network, in eval mode, and infers the parameters that require grad.
    Its posterior is p(w | data), proportional to p(w) times the product over the rows of p(y | network(x, w)).

    Parameters
    ----------
    network : torch.nn.Module
        Maps a batch of inputs to one row of outputs each; for classes, to logits.
    likelihood : Likelihood, default Gaussian()
        The distribution of a row's targets, given its outputs.
    prior : Prior, default Prior()
        The distribution of the P free weights w.

    Examples
    --------
    >>> model = lb.Model(lb.mlp(2, 8, 1, seed=0), lb.Gaussian(beta=25.0), lb.Prior(groups="layer"))
    >>> model.weights.shape, model.groups, model.beta
    (torch.Size([33]), ('0', '2'), 25.0)
    >>> model.restrict("last_layer").weights.shape
    torch.Size([9])
    """

    kind = "model"
    has_predictive = True
    likelihood: Likelihood
    prior: Prior
    #: The degrees of freedom of beta, if it is an estimate whose uncertainty VI, SVGD and HMC are to allow for.
    noise_dof = math.inf
    #: The same of each beta, where they hold it at the evidence's estimate.
    held_dofs: tuple[float, ...] = ()
    #: The prior of those parameters of the likelihood that they sample. A point then ends in their coordinates.
    likelihood_prior: LikelihoodPrior | None = None
    #: The parameters of a curve that vary by group.
    by_group: ByGroup | None = None
    #: During a fit to dependent rows, the point of their correlation and of the spreads between their groups.
    dependence: Tensor | None = None
    #: A subset of the weights that only the data can choose.
    pending_subset: MostUncertain | None = None
    guess: LastLayerGuess | None = None
    #: Whether a fit took the defaults for a user who stated no alpha. One who states or holds it gets the textbook.
    is_adapted = False
    #: Where the prior is over standardised weights: their map to `weights`, and their values before its rounding.
    unit_map: UnitMap | None = None
    standard_weights: Tensor | None = None
    #: How many of the rows that it was fitted on were left out as exact copies of others.
    copies = 0
    #: The column names of the data frame that it was fitted on, and inputs of those shapes and dtypes with no rows.
    columns: tuple[str, ...] | None = None
    example: Inputs | None = None
    #: The network as a function of the weight vector, the prior over that vector, and what a fit assumes of the two.
    function: Network
    weight_prior: WeightPrior
    defaults: Defaults

    @differentiable()
    def __init__(self, network: nn.Module, likelihood: Likelihood | None = None, prior: Prior | None = None):
        self.likelihood = Gaussian() if likelihood is None else likelihood
        self.prior = Prior() if prior is None else prior
        _check_type("network", network, nn.Module, "lb.mlp(8, (50,), 1)")
        _check_type("likelihood", self.likelihood, Likelihood, "lb.Gaussian() or lb.Categorical()")
        _check_type("prior", self.prior, Prior, "lb.Prior(alpha=1.0)")
        #: Whether the network came in a DistributedDataParallel, under which rank 0's buffers stand for all.
        self.replicated = isinstance(network, DistributedDataParallel) and network.broadcast_buffers
        function = as_network(copy_module(network)).with_classes_last(self.likelihood.class_dim or -1)
        start = function.starting_weights() if self.prior.parameters else None
        vars(self).update(_laid_out(function, self.prior, None, start))

    @cached_property
    def _weights(self) -> Tensor:
        return self.function.starting_weights()

    @property
    def weights(self) -> Tensor:
        """The free weights as one vector [P], in the order of `named_parameters()`."""
        return self._weights.clone()

    @property
    def network(self) -> nn.Module:
        """A copy of the network that holds this model's weights, as `to_module()` returns it."""
        return self.to_module()

    @property
    def device(self) -> torch.device:
        """The device of the network, on which a fit runs."""
        return self.function.device

    @property
    def groups(self) -> tuple[str, ...]:
        """The names of the prior's G groups, in the order of `alpha`."""
        return self.weight_prior.grouping.names

    @property
    def alpha(self) -> Tensor:
        """The prior precision of each group, [G]."""
        return self.weight_prior.alpha.clone()

    @property
    def beta(self) -> float | Tensor | None:
        """The noise precision: a number, one per output, or None where the likelihood has none."""
        if not self.likelihood.has_beta:
            return math.inf if needs_sigma(self.likelihood) else None
        betas = self.betas
        return betas if len(betas) > 1 else float(betas)

    def to_module(self) -> nn.Module:
        """Return a copy of the network, in eval mode, that holds this model's weights."""
        return self.function.to_module(self._weights)

    def by_name(self, vector: Tensor) -> dict[str, Tensor]:
        """Split vectors over the weights by the names of the network's parameters.

        Parameters
        ----------
        vector : Tensor [..., P]
            Such as `weights`, or a posterior's `std()` or samples.

        Returns
        -------
        dict of str to Tensor
            Each is [..., *shape] for its parameter's shape, or [..., p] if only p of its entries are free.

        Examples
        --------
        >>> model = lb.Model(lb.mlp(2, 8, 1, seed=0))
        >>> model.by_name(model.weights)["0.weight"].shape
        torch.Size([8, 2])
        """
        named = {}
        for parameter in self.function.slices:
            piece = vector[..., parameter.span]
            if parameter.index is None:
                piece = piece.reshape(piece.shape[:-1] + parameter.value.shape)
            named[parameter.name] = piece
        return named

    def replace(
        self, *, weights: Any = None, alpha: Any = None, beta: Any = None, prior: Prior | None = None
    ) -> "Model":
        """Return a model like this one, with new values for the arguments that are given.

        Parameters
        ----------
        weights : vector [P]
            Where a fit starts, or the weights that it keeps if it does not search.
        alpha, beta : float or sequence of float
            One value, or one for each group or output.
        prior : Prior
            An `alpha` that is given too takes the place of this prior's own.

        Examples
        --------
        >>> lb.Model(lb.mlp(2, 8, 1, seed=0)).replace(alpha=0.5).alpha.tolist()
        [0.5]
        """
        changes: dict[str, Any] = {}
        if weights is not None:
            weights = as_tensor(weights, "weights").detach().to(self._weights, copy=True)
            if weights.shape != self._weights.shape:
                raise ValueError(f"weights must have shape ({len(self._weights)},), not {tuple(weights.shape)}.")
            check_finite(weights, "weights")
            changes["_weights"] = weights
            if self.guess is not None and not torch.equal(weights, self._weights):
                changes["guess"] = self.guess._replace(can_correct=False)
        if prior is not None:
            _check_type("prior", prior, Prior, "lb.Prior(alpha=1.0)")
            changes |= _laid_out(self.function, prior if alpha is None else prior.with_alpha(alpha), self.by_group)
            changes |= {"is_adapted": False, "unit_map": None}
        elif alpha is not None and len(self.weight_prior.alpha):
            prior = self.prior.with_alpha(alpha)
            changes["prior"] = prior
            changes["weight_prior"] = self.weight_prior.with_alpha(prior.alpha)
        elif alpha is not None and torch.as_tensor(alpha).numel():
            raise ValueError("Every parameter of this model has a prior of its own, so it has no alpha.")
        if beta is not None:
            changes["likelihood"] = self.likelihood.with_hyperparameters({"beta": beta})
            changes |= {"noise_dof": math.inf, "held_dofs": ()}
            if "beta" in self.sampled_names:
                changes["likelihood_prior"] = None
        return self.changed(**changes)

    def changed(self, **attributes: Any) -> "Model":
        """Return a shallow copy with these attributes. Nothing is checked."""
        model = copy.copy(self)
        vars(model).update(attributes)
        return model

    def hyperparameters(self) -> dict[str, Hyperparameter]:
        """Return what the evidence may choose: "alpha" [G], "beta" [n_betas] and the likelihood's other parameters."""
        found = {"alpha": Hyperparameter(self.alpha)} if len(self.weight_prior.alpha) else {}
        for name, value in self.likelihood.hyperparameters().items():
            entries = torch.tensor(value, dtype=torch.float64, device=self.device).reshape(-1)
            found[name] = Hyperparameter(entries, constraint_of(self.likelihood, name))
        return found

    def with_hyperparameters(self, values: Mapping[str, Any]) -> "Model":
        """Return this model with other values of some of its `hyperparameters`.

        Parameters
        ----------
        values : mapping
            By name, each a value in the shape that `hyperparameters` gives, or a `Hyperparameter` for its `value`.
        """
        values = {name: own.value if isinstance(own, Hyperparameter) else own for name, own in values.items()}
        model = self.replace(alpha=values.get("alpha"), beta=values.get("beta"))
        others = {name: value for name, value in values.items() if name not in ("alpha", "beta")}
        return model.changed(likelihood=model.likelihood.with_hyperparameters(others)) if others else model

    # Subsets of the weights

    @differentiable()
    def restrict(self, subset: Any) -> "Model":
        """Return a model that infers only some of these weights, and fixes the others at their present values.

        Parameters
        ----------
        subset : "last_layer", one or several `fnmatch` patterns, indices into `weights`, a mask, or `MostUncertain`
            "last_layer" is the last layer with a weight matrix to act on each output. Until a fit has run the
            network, it is taken to be the one that was registered last.

        Examples
        --------
        >>> lb.Model(lb.mlp(2, 8, 1, seed=0)).restrict("*.bias").weights.shape
        torch.Size([9])
        """
        if self.pending_subset is not None:
            raise ValueError("MostUncertain chooses among the weights at the fit, so restrict the model to it last.")
        if isinstance(subset, MostUncertain):
            if not self.weight_prior.is_diagonal or subset.n > self.dim:
                raise ValueError(f"{subset} needs that many weights, with no named prior. The model has {self.dim:,}.")
            return self.changed(pending_subset=subset)
        if isinstance(subset, str) and subset == "last_layer":
            if self.guess is not None:
                return self
            return self.with_free(last_registered_layer(self.function)).changed(guess=LastLayerGuess(self, True))
        guess = self.guess and self.guess._replace(can_correct=False)
        return self.with_free(free_entries(self.function, subset)).changed(guess=guess)

    def with_free(self, free: FreeEntries, shares_module: bool = True) -> "Model":
        """Return the model of these weights alone. Unless it `shares_module`, nothing else holds its network."""
        has_new_weights = "_weights" in vars(self) and not torch.equal(self._weights, self.function.starting_weights())
        if shares_module and not has_new_weights:
            network = self.function.with_free(free)
        else:
            network = as_network(self.to_module(), free).with_classes_last(self.function.class_dim)
        prior = prior_of_subset(self.prior, self.weight_prior, self.function, network)
        model = self.changed(
            **_laid_out(network, prior, self.by_group), _weights=network.starting_weights(), guess=None
        )
        return model if self.unit_map is None else with_units(model, self.unit_map.units).changed(standard_weights=None)

    # What the inference methods use

    @property
    def space(self) -> WeightPrior | UnitMap:  # type: ignore[override]
        return self.unit_map or self.weight_prior

    @property
    def dim(self) -> int:
        return self.function.size

    @property
    def dtype(self) -> torch.dtype:
        return self.function.dtype

    @property
    def prior_precision(self) -> Tensor:
        """The alpha of each weight, [P]. It is 0 for a weight in no group."""
        return self.weight_prior.precision

    @property
    def betas(self) -> Tensor:
        """The betas as a tensor [n_betas], or a single 1 where the likelihood has none."""
        return self.likelihood.betas(self.device)

    @property
    def sampled_names(self) -> tuple[str, ...]:
        return self.likelihood_prior.names if self.likelihood_prior else ()

    @property
    def sampled_coordinates(self) -> LikelihoodCoordinates:
        return LikelihoodCoordinates(self.likelihood, self.sampled_names, self.device)

    @property
    def further_coordinates(self) -> list[str]:  # type: ignore[override]
        return self.sampled_coordinates.row_names if self.likelihood_prior else []

    def at_point(self, point: Tensor) -> Any:
        model = self.replace(weights=self.constrain(point[None])[0][0])
        if len(point) == self.space.size:
            return model
        return model.changed(likelihood=self.sampled_coordinates.at(point[self.space.size :].double()))

    def in_user_units(self) -> Any:
        network = self.function
        if not isinstance(network, StandardisedNetwork):
            return self
        model = self.changed(function=network.original, unit_map=network.unit_map, standard_weights=self._weights)
        return model.at_point(self._weights)

    def adaptations(self) -> dict[str, str]:
        lines = {"units": "standardised within the fit, so alpha is that of standardised data"} if self.unit_map else {}
        return lines | ({"rows": f"{self.copies:,} exact copies of others are left out"} if self.copies else {})

    def copies_on(self, device: torch.device) -> dict[int, Any]:
        return self.function.copies_on(device)

    @property
    def description(self) -> str:
        return f"{self.function.description} with a {type(self.likelihood).__name__} likelihood"

    def __repr__(self) -> str:
        groups = "1 group" if len(self.groups) == 1 else f"{len(self.groups)} groups"
        parts = [self.function.name]
        if in_groups := int(self.prior_precision.count_nonzero()):
            parts.append(f"{in_groups:,} weights in {groups}")
        if self.weight_prior.names:
            parts.append(f"parameters {self.weight_prior.names}")
        return f"Model({', '.join(parts)}, {self.likelihood!r})"

    @property
    def entry_names(self) -> list[str]:
        shapes = {name: piece.shape for name, piece in self.by_name(self._weights).items()}
        return [entry for name, shape in shapes.items() for entry in entry_names(name, shape)]

    def named_values(self, values: Tensor) -> dict[str, Tensor]:
        return self.function.with_constants(self.weight_prior.by_name(values), self._weights)

    # Saving

    def to_state(self) -> State:
        state = super().to_state() | network_state(self.function, self._weights, self.example)
        state |= likelihood_state(self.likelihood)
        state |= {"prior": self.prior, "columns": self.columns, "replicated": PickleOnly(self.replicated)}
        state |= {
            "default_alpha": self.prior.alpha_is_default,
            "default_beta": has_default_beta(self.likelihood),
            "adapted": self.is_adapted,
            "copies": self.copies,
            "units": self.unit_map and [*self.unit_map.units, self.standard_weights],
        }
        if self.by_group is not None:
            state["by_group"] = self.by_group.to_state()
        if self.held_dofs:
            state["held_dofs"] = self.held_dofs
        if self.likelihood_prior is not None:
            state["likelihood_prior"] = list(self.likelihood_prior)
        if self.pending_subset is not None:
            state["pending_subset"] = self.pending_subset
        if self.prior.parameters:
            state["prior"] = dataclasses.replace(self.prior, parameters=None)
            state["named"] = {"priors": priors_to_state(self.prior.parameters), "noise_dof": self.noise_dof}
        if self.guess is not None:
            state["guess"] = PickleOnly((self.guess.unrestricted.to_state(), self.guess.can_correct))
        return state

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        network = restore_network(state, user_code)
        likelihood = restore_likelihood(state, user_code)
        prior = state["prior"]
        model = object.__new__(cls)
        if state.get("named", {}).get("default_beta") or state.get("default_beta"):  # format 2 has the first
            likelihood = as_noise(likelihood).with_beta(DEFAULT_BETA)
        if state.get("default_alpha"):
            prior = dataclasses.replace(prior, alpha=DEFAULT_ALPHA)
        if named := state.get("named"):
            prior = dataclasses.replace(prior, parameters=priors_from_state(named["priors"], user_code))
            vars(model)["noise_dof"] = float(named["noise_dof"])
        if "guess" in state:
            unrestricted, can_correct = state["guess"]
            vars(model)["guess"] = LastLayerGuess(Model.from_state(unrestricted, user_code), can_correct)
        by_group = ByGroup.from_state(state["by_group"], user_code) if "by_group" in state else None
        vars(model).update(
            _laid_out(network, prior, by_group),
            likelihood=likelihood,
            pending_subset=state.get("pending_subset"),
            replicated=state.get("replicated", False),
            columns=state["columns"],
            example=state["example"],
            is_adapted=state.get("adapted", False),
            copies=state.get("copies", 0),
            held_dofs=tuple(state.get("held_dofs", ())),
        )
        if "likelihood_prior" in state:
            vars(model)["likelihood_prior"] = LikelihoodPrior(*map(tuple, state["likelihood_prior"]))
        if state.get("units"):
            *units, standard_weights = state["units"]
            vars(model).update(unit_map=with_units(model, Units(*units)).unit_map, standard_weights=standard_weights)
        return model


def with_units(model: Model, units: Units) -> Model:
    """Return the model of a perceptron with the same weights, whose prior is over the standardised ones."""
    layers = end_layers(model.function)
    if layers is None:
        raise ValueError("net= is not the network that was saved, which was a plain perceptron.")
    return model.changed(unit_map=UnitMap(model.function, *layers, units))


def standardised(model: Model) -> Model:
    """Return the model on which a fit works, whose weights are those that the prior is over."""
    unit_map = model.unit_map
    if unit_map is None:
        return model
    weights = model.standard_weights
    if weights is None or not torch.equal(unit_map.constrain(weights[None])[0][0], model.weights):
        weights = unit_map.unconstrain(model.weights[None])[0][0]
    return model.changed(function=StandardisedNetwork(model.function, unit_map), unit_map=None, _weights=weights)


def _laid_out(network: Network, prior: Prior, by_group: ByGroup | None, start: Tensor | None = None) -> dict[str, Any]:
    """Return the attributes of a `Model` that follow from its network and its prior."""
    weight_prior = lay_out(prior, network, start)
    if by_group is not None:  # the weight of a separate parameter is only a mean, and the groups have its prior
        shapes = {own.name: own.value.shape for own in network.slices}
        separate = (
            NamedPrior(name, own, shapes[name], CPU) for name, own in by_group.separate.items() if name in shapes
        )
        proper = [own.name for own in separate if not own.is_improper]
        weight_prior.improper = [name for name in weight_prior.improper if name not in proper]
    flat = ", ".join(map(repr, weight_prior.improper))
    undefined = f"The evidence is undefined under the flat prior of {flat}. Give a distribution, or two bounds."
    return {
        "function": network,
        "prior": prior,
        "by_group": by_group,
        "weight_prior": weight_prior,
        "defaults": network.defaults(all_named=not len(weight_prior.alpha), any_flat=bool(flat)),
        "uses_numpy": network.uses_numpy,
        "has_named_parameters": bool(weight_prior.names),
        "why_no_evidence": undefined if flat else None,
    }


def _check_type(name: str, value: Any, expected: type, example: str) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__} such as {example}, but it is {value!r}.")
