"""`mix`: several posteriors as one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy import special
from torch import Tensor

from laplacebnn.core.devices import CPU, as_device
from laplacebnn.core.errors import check_count
from laplacebnn.core.posterior import Posterior, outcome, summary
from laplacebnn.core.random import integers, seeded
from laplacebnn.core.saving.serialize import State, Stateful, UserCode, restore
from laplacebnn.data.inputs import map_inputs
from laplacebnn.likelihoods.general.reading import describe_targets
from laplacebnn.model.model import Model
from laplacebnn.prediction.left_out import LeftOut
from laplacebnn.prediction.mixture import Mixture
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.stacked import StackedPredictive
from laplacebnn.prediction.sums import Gaussians, Question


class MixedPosterior(Posterior):
    """The mixture sum_m weights[m] p_m of several posteriors, as `mix` returns it.

    Attributes
    ----------
    members : tuple of posteriors
        Ask these for their parameters, alpha and beta.
    weights : tuple of float
        They add up to 1.
    model : Model
        That of the member with the most weight.
    """

    kind = "mixture"
    has_evidence = False

    def __init__(self, members: Sequence[Posterior], weights: Sequence[float], names: Sequence[str]) -> None:
        self.members = tuple(members)
        self.weights = tuple(weights)
        self._names = list(names)
        self._mixture = Mixture(*map(list, zip(*((own, weight) for own, weight in zip(members, weights) if weight))))
        self.model = members[int(np.argmax(weights))].model
        self.converged = all(member.converged for member in self._mixture.members)
        self.history = ()
        if all(seconds := [member.provenance.seconds or 0 for member in members]):
            self.provenance.seconds = sum(seconds)

    @property
    def has_dependent_rows(self) -> bool:  # type: ignore[override]
        return any(member.has_dependent_rows for member in self.members)

    @property
    def links(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(dict.fromkeys(link for member in self.members for link in member.links))

    @property
    def alpha(self) -> Any:
        raise AttributeError("Each of a mixture's members has its own alpha and beta.")

    beta = alpha

    def predictive(
        self,
        x: Any,
        *,
        trials: Any = None,
        exposure: Any = None,
        group: Any = None,
        position: Any = None,
        samples: int | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Predictive:
        """Return the mixture of the members' predictions at `x`.

        `trials`, `exposure`, `group`, `position`, `samples`, `seed` and `progress` are as in each one's `predictive`.
        """
        links = {"group": group, "position": position}
        self.check_links(**links)
        options = {"trials": trials, "exposure": exposure, "samples": samples, "seed": seed, "progress": progress}
        parts = [
            own.predictive(x, **options, **{name: links[name] for name in own.links}) for own in self._mixture.members
        ]
        return StackedPredictive(parts, self._mixture.weights)

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw weights [n, P], each from one member. The members must have the same parameters.

        The same `seed` gives the same draws.
        """
        check_count("n", n)
        layouts = {tuple((own.name, own.span.stop) for own in member.model.function.slices) for member in self.members}
        if len(layouts) > 1:
            raise ValueError("The members have different parameters. Sample one of `members`, or use sample_outputs.")
        with seeded(seed, CPU):
            return self._mixture.draws(n, lambda member, count: member.sample(count, seed=int(integers(2**31, 1))))

    def sample_outputs(self, x: Any, n: int, *, seed: int | None = None) -> Tensor:
        """Draw n whole functions at the rows of `x`, [n, N, ...], each from one Laplace member, under a `seed`."""
        check_count("n", n)
        return self._linearised("sample_outputs").sample_outputs(x, n, seed)

    def measurements(self, x: Any) -> Any:
        """Return what `select` needs."""
        return self._linearised("select").measurements(x)

    def _linearised(self, what: str) -> Mixture:
        if not all(hasattr(member, "linearised") for member in self._mixture.members):
            raise ValueError(f"{what} needs a mixture of Laplace posteriors.")
        return Mixture([member.linearised for member in self._mixture.members], self._mixture.weights)

    def sums(self, question: Question) -> Gaussians:
        return Gaussians.mixed([member.sums(question) for member in self._mixture.members], self._mixture.weights)

    def left_out(self, data: Any) -> LeftOut:
        parts = [member.left_out(data) for member in self._mixture.members]
        weights = self._mixture.weights
        influence = sum(weight * part.influence for weight, part in zip(weights, parts))
        predictive = StackedPredictive([part.predictive for part in parts], weights)
        return parts[0]._replace(predictive=predictive, influence=influence)

    def to(self, device: torch.device | str | int) -> Self:
        """Return the mixture with every member on another device."""
        if as_device(device) == self.model.device:
            return self
        return type(self)([member.to(device) for member in self.members], self.weights, self._names)

    def _summary(self) -> tuple[str, dict[str, str]]:
        lines = {
            name: f"weight {weight:.3g}; {repr(member).splitlines()[0]}; {outcome(member.converged)}"
            for name, weight, member in zip(self._names, self.weights, self.members)
        }
        return f"Mixture of {len(lines)} posteriors", lines

    def __repr__(self) -> str:
        return summary(*self._summary())

    def to_state(self) -> State:
        members = [member.to_state() for member in self.members]
        return Stateful.to_state(self) | {"members": members, "weights": self.weights, "names": self._names}

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        count = len(state["members"])
        each = {key: own if isinstance(own, list | tuple) else [own] * count for key, own in user_code.items()}
        for key, own in each.items():
            if len(own) != count:
                raise ValueError(f"{key}= has {len(own)} entries, but the mixture has {count} members.")
        codes = [{key: own[index] for key, own in each.items()} for index in range(count)]
        return cls(list(map(restore, state["members"], codes)), state["weights"], state["names"])


def mix(posteriors: Any, weights: Any = None) -> MixedPosterior:
    """Return several posteriors of the same targets as one: fits from several seeds, an ensemble, or rival theories.

    It predicts, compares, plots, saves and answers questions as any posterior does. Where the members disagree, its
    error bars grow.

    Parameters
    ----------
    posteriors : sequence or dict of the results of `fit`
        Their methods, networks and likelihoods may differ.
    weights : sequence of float, or "evidence", optional
        By default they are equal. Numbers are scaled to add up to 1. "evidence" gives each Laplace fit its posterior
        probability at equal prior odds, which suits rival formulas. Networks from several seeds differ by several nats
        through chance, and predict better with equal weights.

    Returns
    -------
    MixedPosterior
        With the `members` and their `weights`.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = (2 * x).sin() + 0.1 * (40 * x).cos()
    >>> mixed = lb.mix([lb.fit(lb.Model(lb.mlp(1, 3, 1, seed=seed)), (x, y)) for seed in range(2)])
    >>> mixed.weights, mixed.predictive(x).std.shape
    ((0.5, 0.5), torch.Size([20, 1]))
    """
    if isinstance(posteriors, Posterior) or not hasattr(posteriors, "__iter__"):
        raise TypeError("mix takes a list or a dict of posteriors, as in mix([first, second]).")
    named = posteriors if isinstance(posteriors, Mapping) else dict(enumerate(posteriors))
    if not named:
        raise ValueError("mix needs at least one posterior.")
    _check_same_targets(named)
    if isinstance(weights, Mapping):
        weights = [weights.get(name, math.nan) for name in named]
    shares = _by_evidence(named) if isinstance(weights, str) and weights == "evidence" else _given(weights, len(named))
    return MixedPosterior(list(named.values()), shares.tolist(), list(map(str, named)))


def _check_same_targets(named: Mapping[Any, Any]) -> None:
    for name, member in named.items():
        if not (isinstance(member, Posterior) and isinstance(member.model, Model)):
            raise TypeError(
                f"mix takes what lb.fit gives for a Model, and member {name!r} is a {type(member).__name__}."
            )
    facts = {
        "targets": {name: _targets_of(own.model) for name, own in named.items()},
        "columns": {name: own.model.columns for name, own in named.items()},
        "devices": {name: str(own.model.device) for name, own in named.items()},
    }
    for what, by_name in facts.items():
        if len(set(by_name.values()) - {None}) > 1:
            each = "; ".join(f"member {name!r} has {fact}" for name, fact in by_name.items())
            raise ValueError(f"The posteriors are of different {what}: {each}. Mix those of one task.")


@torch.no_grad()
def _targets_of(model: Model) -> str | None:
    """Return a phrase for what a fitted model predicts, or None if it refuses made-up inputs."""
    if model.example is None:
        return None
    try:
        output = model.function(model.weights, map_inputs(lambda own: own.new_ones(2, *own.shape[1:]), model.example))
    except Exception:  # the user's code may refuse them in any way
        return None
    return describe_targets(model.likelihood, torch.zeros_like(output))


def _given(weights: Any, count: int) -> np.ndarray:
    if isinstance(weights, str):
        raise ValueError(f'weights must be numbers or "evidence", but it is {weights!r}.')
    values = np.ones(count) if weights is None else np.asarray(weights, dtype=float)
    if values.shape != (count,) or not (np.isfinite(values).all() and values.min() >= 0 < values.max()):
        raise ValueError(f"weights must be {count} finite numbers, none negative and not all 0, but it is {weights!r}.")
    return values / values.sum()


def _by_evidence(named: Mapping[Any, Any]) -> np.ndarray:
    for name, member in named.items():
        if not (member.has_evidence and hasattr(type(member), "log_evidence")):
            reason = member.model.why_no_evidence or 'It takes lb.Laplace() with a structure such as "full" or "kron".'
            raise ValueError(f"Member {name!r} has no evidence to weight it by. {reason}")
    if len({round(float(member.quadratic.statistics.count.sum()), 6) for member in named.values()}) > 1:
        raise ValueError("The members were fitted to different rows, so their evidences cannot be compared.")
    return special.softmax([member.log_evidence for member in named.values()])
