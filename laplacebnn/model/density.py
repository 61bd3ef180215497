"""A log density with no network, on which the inference methods also run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import check_count
from laplacebnn.core.posterior import Immutable
from laplacebnn.data.inputs import as_tensor, check_finite
from laplacebnn.model.support import Support


class Density(Immutable):
    """An unnormalised density. Its posteriors' samples and `log_prob` are on the density's own scale.

    Parameters
    ----------
    log_prob : callable
        Maps a float64 tensor [S, dim] to [S]. If it has no gradient, VI takes the score function instead.
    dim : int
    init : [dim] or [n, dim], optional
        Where to start. With several rows, particles and chains start from them in turn. The work happens on its device,
        or else on the CPU.
    support : a constraint of `torch.distributions`, or one per coordinate
        Continuous coordinates are mapped to the real line, with the Jacobian. Discrete ones need `VI`.
    factors : one sequence of coordinates per term, or a boolean matrix [terms, dim]
        Which coordinates each term of the density holds, for Rao-Blackwellisation. `log_prob` then returns
        the terms, [S, terms].
    """

    def __init__(
        self, log_prob: Callable[[Tensor], Any], dim: int, *, init: Any = None, support: Any = None, factors: Any = None
    ) -> None:
        if not callable(log_prob):
            raise TypeError(f"log_prob must be a function from [S, dim] to [S], not a {type(log_prob).__name__}.")
        check_count("dim", dim)
        self.log_prob, self.dim, self.support = log_prob, int(dim), support
        self.space = Support(support, self.dim)
        self.factors = None if factors is None else _listed_factors(factors, self.dim)
        self._starts = self._read_starts(init)

    def _read_starts(self, init: Any) -> Tensor:
        if init is None:
            return self.space.origin(torch.empty(0, dtype=torch.float64, device=CPU))[None]
        init = as_tensor(
            init if getattr(init, "ndim", isinstance(init, Sequence)) else [float(init)] * self.dim, "init"
        )
        if init.shape[-1] != self.dim or init.ndim > 2:
            raise ValueError(f"init must have shape ({self.dim},) or (n, {self.dim}), not {tuple(init.shape)}.")
        check_finite(init, "init")
        points, inside = self.space.free(init.detach().double().reshape(-1, self.dim))
        if not inside.all():
            raise ValueError("init is outside the support, or on its edge. Give a point strictly inside it.")
        return points

    @property
    def starts(self) -> Tensor:
        """The starting points [n, size], unconstrained."""
        return self._starts.clone()

    @property
    def device(self) -> torch.device:
        return self._starts.device

    def copies_on(self, device: torch.device) -> dict[int, Any]:
        """The user's function is not ours to copy, so it must itself accept points on that device."""
        return {id(self.log_prob): self.log_prob}

    def checked_terms(self, result: Any, values: Tensor) -> Tensor:
        """What `log_prob` returned for these values, as [S, terms]."""
        result = torch.as_tensor(result, dtype=values.dtype, device=values.device)
        expected = (len(values),) if self.factors is None else (len(values), len(self.factors))
        if result.shape != expected:
            each = "one value per row" if self.factors is None else "one column for each of its factors"
            raise ValueError(
                f"log_prob returned shape {tuple(result.shape)} for points of shape {tuple(values.shape)}, but it must "
                f"return {expected}: {each}. Index coordinates as z[:, i], and sum over the last axis."
            )
        return result.reshape(len(values), -1)

    @property
    def description(self) -> str:
        return f"a density in {self.dim} dimensions"

    def __repr__(self) -> str:
        return f"Density({getattr(self.log_prob, '__name__', 'log_prob')}, dim={self.dim})"


def _listed_factors(factors: Any, dim: int) -> tuple[tuple[int, ...], ...]:
    listed = []
    for factor in factors:
        held = torch.as_tensor(factor, device="cpu").reshape(-1)
        if held.dtype == torch.bool and len(held) == dim:
            held = held.nonzero()[:, 0]
        if len(held) and (
            held.is_floating_point() or held.dtype == torch.bool or not 0 <= held.min() <= held.max() < dim
        ):
            raise ValueError(f"Each factor must list coordinates from 0 to {dim - 1}, but one is {factor!r}.")
        listed.append(tuple(held.unique().tolist()))
    if missing := sorted(set(range(dim)).difference(*listed)):
        raise ValueError(f"No factor holds coordinate {missing[0]}. List every coordinate that each term depends on.")
    return tuple(listed)
