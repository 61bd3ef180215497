"""The user's prior and simulator, checked, in unconstrained coordinates."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from laplacebnn.core.devices import CPU
from laplacebnn.core.runtime import seeded
from laplacebnn.data.inputs import as_tensor, check_finite
from laplacebnn.model.support import Support
from laplacebnn.optimize.whitening import Whitening

#: The simulator is given up on when fewer than one of this many rows succeeds.
ATTEMPTS = 20


def read_rows(x: Any) -> Tensor:
    rows = as_tensor(x, "x").detach().to(CPU, torch.float64)
    check_finite(rows, "x")
    return rows


def same_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """A row of one number may come with or without its axis."""
    return (first or (1,)) == (second or (1,))


def centre_and_scale(rows: Tensor) -> Whitening:
    """By the median and quartiles, which heavy tails leave alone. Mostly constant columns use the mean deviation."""
    ordered = rows.sort(0).values
    low, centre, high = (ordered[quarter * len(rows) // 4] for quarter in (1, 2, 3))
    scale = ((high - low) / 1.349).where(high > low, (rows - centre).abs().mean(0))
    return Whitening(centre, scale.where(scale > 0, 1.0))


@contextmanager
def numpy_seeded() -> Iterator[None]:
    """Seed numpy's global generator from torch's, then put it back."""
    state = np.random.get_state()
    np.random.seed(int(torch.randint(2**32, ())))
    try:
        yield
    finally:
        np.random.set_state(state)


class FreePrior:
    """A prior as a density over unconstrained points."""

    def __init__(self, prior: Distribution) -> None:
        if not isinstance(prior, Distribution):
            raise TypeError(f"prior must be a torch distribution, such as Normal(0, 1), not {type(prior).__name__}.")
        self._prior, self._shape = prior, prior.batch_shape + prior.event_shape
        if len(self._shape) > 1:
            raise ValueError(f"prior must be over a number or a vector, but its draws have shape {list(self._shape)}.")
        support: Any = prior.support
        if support.is_discrete:
            raise ValueError("prior must be continuous, because the posterior is a transformed Gaussian.")
        while not isinstance(support, type(torch.distributions.constraints.real_vector)) and hasattr(
            support, "base_constraint"
        ):
            support = support.base_constraint  # a mixture's components
        self.constraint, self.support = support, Support(support, self._shape.numel())
        with seeded(0, CPU):
            probe = prior.sample((2,))
        if probe.device != CPU:
            raise ValueError(f"prior must be on the CPU, but it is on {probe.device}.")
        self._dtype = torch.float64
        try:
            prior.log_prob(probe.double())
        except RuntimeError:  # priors that multiply by a matrix do not promote
            self._dtype = probe.dtype

    def log_prob(self, points: Tensor) -> Tensor:
        values, log_det = self.support.constrain(points)
        terms = self._prior.log_prob(values.reshape(-1, *self._shape).to(self._dtype))
        return terms.reshape(len(points), -1).sum(1) + log_det

    def frame(self) -> Whitening:
        """A Gaussian that is about as wide as the prior."""
        points, inside = self.support.free(self._prior.sample((4096,)).reshape(4096, -1).double())
        axes = centre_and_scale(points[inside])
        covariance = torch.atleast_2d(axes.inverse(points[inside]).clamp(-5, 5).T.cov())
        return Whitening.of_covariance(axes.centre, covariance * axes.root * axes.root[:, None])


class Simulations(NamedTuple):
    """Flat rows. Without local variables, `z` has no columns."""

    points: Tensor
    x: Tensor
    z: Tensor


class Simulator:
    """Calls the user's function, checks what it returns, and counts the rows that are not finite."""

    def __init__(self, function: Callable[[Any], Any], support: Support, x_shape: tuple[int, ...], numpy: bool) -> None:
        self._function, self._support, self._numpy = function, support, numpy
        self.x_shape, self.total, self.failed = x_shape, 0, 0
        self.z_shape: tuple[int, ...] | None = None

    @torch.no_grad()
    def __call__(self, proposal: Whitening, count: int) -> Simulations:
        """`count` finite simulations at points drawn from the proposal."""
        parts = list[Simulations]()
        for _ in range(ATTEMPTS):
            parts.append(self._run(proposal(proposal.noise(count))))
            if (kept := sum(len(part.x) for part in parts)) >= count:
                return Simulations(*(torch.cat(column)[:count] for column in zip(*parts)))
        raise RuntimeError(
            f"The simulator returned NaN or infinity in {ATTEMPTS * count - kept:,} of its last {ATTEMPTS * count:,} "
            "rows. Check it, or narrow the prior to where it works."
        )

    def _run(self, points: Tensor) -> Simulations:
        # A copy, since a simulator may write to its argument.
        theta = self._support.constrain(points)[0].clone()
        x, z = self._checked(self._function(theta.numpy() if self._numpy else theta), len(points))
        good = x.isfinite().all(1) & z.isfinite().all(1)
        self.total, self.failed = self.total + len(good), self.failed + int((~good).sum())
        return Simulations(points[good], x[good], z[good])

    def _checked(self, output: Any, count: int) -> tuple[Tensor, Tensor]:
        parts = output if isinstance(output, tuple) else (output,)
        if len(parts) not in (1, 2):
            raise ValueError(f"The simulator must return x or (x, z), but it returned a tuple of {len(parts)}.")
        x, *local = (as_tensor(part, f"The simulator's {name}").detach() for part, name in zip(parts, "xz"))
        if len(x) != count or not same_shape(tuple(x.shape[1:]), self.x_shape):
            raise ValueError(
                f"The simulator's x has shape {list(x.shape)}, but {[count, *self.x_shape]} was expected: "
                "one row for each row of theta, shaped like a row of the data."
            )
        z_shape = tuple(local[0].shape[1:]) if local else None
        if self.total and z_shape != self.z_shape:
            raise ValueError(f"The rows of the simulator's z changed shape between calls: {self.z_shape}, {z_shape}.")
        self.z_shape, z = z_shape, local[0] if local else torch.empty(count, 0)
        if len(z) != count:
            raise ValueError(f"The simulator's z has shape {list(z.shape)}, but {count} rows were expected.")
        if not z.is_floating_point():
            raise ValueError(f"The simulator's z must be continuous, but it is {z.dtype}. Return x alone.")
        return x.to(CPU, torch.float64).reshape(count, -1), z.to(CPU, torch.float64).reshape(count, z[0].numel())
