"""A log density with no network, on which the inference methods also run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.devices import CPU, check_device
from laplacebnn.core.errors import check_count
from laplacebnn.core.random import redirected_if_random, seeded
from laplacebnn.core.saving.serialize import PickleOnly, State, UserCode, user_object
from laplacebnn.data.inputs import as_tensor, check_finite
from laplacebnn.model.base import BaseModel
from laplacebnn.priors.support import Support


class Density(BaseModel):
    """An unnormalised density. Its posteriors' samples and `log_prob` are on the density's own scale.

    Parameters
    ----------
    log_prob : callable
        Maps a float64 tensor [S, dim] to [S]. If it has no gradient, VI uses the score-function estimator instead.
    dim : int
        The number of coordinates.
    init : [dim] or [n, dim], optional
        Where to start. With several rows, particles and chains start from them in turn. The work happens on the device
        of `init`, or else on the CPU.
    support : a constraint of `torch.distributions`, or one per coordinate
        Continuous coordinates are mapped to the real line, with the Jacobian. Discrete ones need `VI`.
    factors : one sequence of coordinates per term, or a boolean matrix [terms, dim]
        The coordinates on which each term of the log density depends, for Rao-Blackwellisation. `log_prob` then
        returns the terms, [S, terms].
    names : sequence of str, optional
        A name for each coordinate, for tables, warnings and ArviZ. "theta[0]", "theta[1]" and so on make a vector.
        By default the coordinates are the vector "z".

    Examples
    --------
    >>> density = lb.Density(lambda z: -(z - 3).square().sum(1) / 2, dim=2)
    >>> lb.fit(density).mode.round().tolist()
    [3.0, 3.0]
    """

    kind = "density"
    has_predictive = False
    space: Support
    _names: tuple[str, ...] | None = None

    def __init__(
        self,
        log_prob: Callable[[Tensor], Any],
        dim: int,
        *,
        init: Any = None,
        support: Any = None,
        factors: Any = None,
        names: Sequence[str] | None = None,
    ) -> None:
        if not callable(log_prob):
            raise TypeError(f"log_prob must be a function from [S, dim] to [S], not a {type(log_prob).__name__}.")
        check_count("dim", dim)
        self.log_prob = log_prob
        self.support = support
        self.space = Support(support, int(dim))
        self.factors = None if factors is None else _read_factors(factors, self.dim)
        self._starts = self._read_init(init)
        self._names = None if names is None else _read_names(names, self.dim)

    def _read_init(self, init: Any) -> Tensor:
        """Check `init`, and return its rows as points [n, unconstrained_dim]."""
        if init is None:
            return self.space.origin(torch.empty(0, dtype=torch.float64, device=CPU))[None]
        has_axes = getattr(init, "ndim", 0) > 0 or isinstance(init, Sequence)
        values = as_tensor(init if has_axes else [float(init)] * self.dim, "init")
        if values.shape[-1] != self.dim or values.ndim > 2:
            raise ValueError(f"init must have shape ({self.dim},) or (n, {self.dim}), not {tuple(values.shape)}.")
        check_device(values.device)
        check_finite(values, "init")
        points, inside = self.unconstrain(values.detach().double().reshape(-1, self.dim))
        if not inside.all():
            raise ValueError("init is outside the support, or on its edge. Give a point strictly inside it.")
        return points

    def __repr__(self) -> str:
        return f"Density({getattr(self.log_prob, '__name__', 'log_prob')}, dim={self.dim})"

    @property
    def dim(self) -> int:
        return self.space.dim

    @property
    def device(self) -> torch.device:
        return self._starts.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64

    @property
    def description(self) -> str:
        return f"a density in {self.dim} dimensions"

    @property
    def starts(self) -> Tensor:
        """The starting points [n, unconstrained_dim]."""
        return self._starts.clone()

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each coordinate."""
        return self._names or tuple(f"z[{index}]" for index in range(self.dim))

    @property
    def entry_names(self) -> list[str]:
        return list(self.names)

    @property
    def has_named_parameters(self) -> bool:  # type: ignore[override]
        return self._names is not None

    def named_values(self, values: Tensor) -> dict[str, Tensor]:
        columns = {name: index for index, name in enumerate(self.names)}
        by_stem: dict[str, list[str]] = {}
        for name in columns:
            by_stem.setdefault(name.partition("[")[0], []).append(name)
        named = {}
        for stem, names in by_stem.items():
            if names == [f"{stem}[{index}]" for index in range(len(names))]:
                named[stem] = values[:, [columns[name] for name in names]]
            else:
                named |= {name: values[:, columns[name]] for name in names}
        return named

    def has_same_points(self, other: BaseModel) -> bool:
        return isinstance(other, Density) and other.space is self.space

    def copies_on(self, device: torch.device) -> dict[int, Any]:
        """Share the user's function with the copy. The function must itself accept points on `device`."""
        return {id(self.log_prob): self.log_prob}

    def check_terms(self, result: Any, values: Tensor) -> Tensor:
        """Check the shape of what `log_prob` returned for values [S, dim], and return it as [S, terms]."""
        result = torch.as_tensor(result, dtype=values.dtype, device=values.device)
        expected = (len(values),) if self.factors is None else (len(values), len(self.factors))
        if result.shape != expected:
            meaning = "one value per row" if self.factors is None else "one column for each of its factors"
            raise ValueError(
                f"log_prob returned shape {tuple(result.shape)} for points of shape {tuple(values.shape)}, but it must "
                f"return {expected}: {meaning}. Index coordinates as z[:, i], and sum over the last axis."
            )
        return result.reshape(len(values), -1)

    def log_terms(self, values: Tensor) -> Tensor:
        """Return the terms [S, terms] of the log density at values [S, dim]. A row that `log_prob` refuses is -inf."""
        try:
            with redirected_if_random(self, self.log_prob):
                result = self.log_prob(values.clone())
        except (ValueError, torch.linalg.LinAlgError):
            # A trial step can overflow a scale, which `torch.distributions` refuses. The other rows are still good.
            if len(values) > 1:
                return torch.cat([self.log_terms(row) for row in values.split(1)])
            n_terms = len(self.factors) if self.factors else 1
            # Computed from `values`, so that the result still has a gradient.
            return (values[:, :1] * 0 - torch.inf).expand(1, n_terms)
        return self.check_terms(result, values)

    def unconstrained_log_prob(self, points: Tensor) -> Tensor:
        """Return the log density [S] of points [S, unconstrained_dim], with the Jacobian of `constrain`."""
        if self.is_unconstrained:
            return self.log_terms(points).sum(1)
        values, log_det = self.constrain(points)
        return self.log_terms(values).sum(1) + log_det

    def to_state(self) -> State:
        # The log density at a few points near the start lets `load` recognise the density that is passed back.
        offsets = self._starts.new_tensor([0.0, 0.15, 0.3])[:, None]
        if self.discrete_ranges:
            offsets = torch.zeros_like(offsets)
        points = self._starts[:1] + offsets
        arguments = {"log_prob": self.log_prob, "support": self.support, "factors": self.factors, "names": self._names}
        return super().to_state() | {
            "dim": self.dim,
            "points": points,
            "values": self._fingerprint(points),
            "arguments": PickleOnly(arguments),
            "starts": PickleOnly(self._starts),
        }

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Any:
        """Rebuild a pickled density. For a file, check and return the density that was passed to `load`."""
        if "arguments" in state:
            density = Density(dim=state["dim"], **state["arguments"])
            vars(density)["_starts"] = state["starts"]
            return density
        density = user_object(state, user_code, "density", "the lb.Density that was fitted")
        if not (isinstance(density, Density) and density.matches(state)):
            raise ValueError(f"density= is not the lb.Density in {state['dim']} dimensions that was fitted.")
        return density

    @torch.no_grad()
    def _fingerprint(self, points: Tensor) -> Tensor:
        """Return the log density at `points`, and leave torch's generator as it was."""
        with seeded(0, self.device):
            return self.unconstrained_log_prob(points)

    def matches(self, state: State) -> bool:
        """Return whether this density has the saved sizes and, up to rounding, the saved values."""
        points = state["points"]
        if self.dim != state["dim"] or self.unconstrained_dim != points.shape[1]:
            return False
        saved = state["values"]
        tolerance = 1e-8 * float(saved.nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(self._fingerprint(points).to(saved), saved, rtol=0, atol=tolerance, equal_nan=True)


def _read_names(names: Any, dim: int) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else tuple(names)
    if len(names) != dim or not all(isinstance(name, str) for name in names) or len(set(names)) != dim:
        raise ValueError(f"names must be {dim} different strings, one for each coordinate, but it is {names!r:.200}.")
    return tuple(map(str, names))


def _read_factors(factors: Any, dim: int) -> tuple[tuple[int, ...], ...]:
    """Check the user's `factors`, and return the sorted coordinates of each."""
    result = []
    for factor in factors:
        coordinates = torch.as_tensor(factor, device="cpu").reshape(-1)
        if coordinates.dtype == torch.bool and len(coordinates) == dim:
            coordinates = coordinates.nonzero()[:, 0]
        if len(coordinates):
            is_integer = not coordinates.is_floating_point() and coordinates.dtype != torch.bool
            if not is_integer or coordinates.min() < 0 or coordinates.max() >= dim:
                raise ValueError(f"Each factor must list coordinates from 0 to {dim - 1}, but one is {factor!r}.")
        result.append(tuple(coordinates.unique().tolist()))
    missing = set(range(dim)).difference(*result)
    if missing:
        raise ValueError(f"No factor holds coordinate {min(missing)}. List every coordinate that each term depends on.")
    return tuple(result)
