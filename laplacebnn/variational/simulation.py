"""The user's prior and simulator, checked, in unconstrained coordinates."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from laplacebnn.core.devices import CPU
from laplacebnn.core.random import integers, redirected, seeded
from laplacebnn.data.inputs import as_tensor, check_finite
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.priors.support import Support

#: The fit gives up when fewer than one in this many simulations succeeds.
MAX_ATTEMPTS = 20

_NUMPY_LOCK = threading.RLock()
#: Returns the context in which the user's code runs, such as `NumpyState.installed`.
Context = Callable[[], AbstractContextManager[None]]


def read_rows(x: Any) -> Tensor:
    """Return the user's data as a finite float64 tensor [N, ...] on the CPU."""
    rows = as_tensor(x, "x").detach().to(CPU, torch.float64)
    check_finite(rows, "x")
    return rows


def same_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Return whether two rows have the same shape. A row of one number may come with or without its axis."""
    return first == second or {first, second} == {(), (1,)}


def robust_whitening(rows: Tensor) -> Whitening:
    """Return a whitening of the columns of rows [S, n] by their medians and quartiles, which heavy tails leave alone.

    A column that is mostly constant is scaled by its mean absolute deviation instead.
    """
    ordered = rows.sort(0).values
    low, median, high = (ordered[quarter * len(rows) // 4] for quarter in (1, 2, 3))
    # The quartiles of a standard normal are 1.349 apart.
    scale = ((high - low) / 1.349).where(high > low, (rows - median).abs().mean(0))
    return Whitening(median, scale.where(scale > 0, 1.0))


def quasi_random_normal(size: int, count: int) -> Tensor:
    """Return at least `count` quasi-random standard normal draws [S, size], whose mean and covariance are exact."""
    with redirected():
        engine = torch.quasirandom.SobolEngine(size, scramble=True)
    uniform = engine.draw(max(count // 2, 4 * size), dtype=torch.float64)
    half = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))
    half = half @ torch.linalg.inv(torch.linalg.cholesky(half.T @ half / len(half))).T
    return torch.cat([half, -half])


class NumpyState:
    """One fit's own state of numpy's global generator, seeded from torch's, for the user's prior and simulator."""

    def __init__(self) -> None:
        self._state = np.random.RandomState(int(integers(2**32))).get_state()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Give numpy's global generator this state inside the block. Fits on threads take turns at this."""
        with _NUMPY_LOCK:
            before = np.random.get_state()
            np.random.set_state(self._state)
            try:
                yield
            finally:
                self._state = np.random.get_state()
                np.random.set_state(before)


class UnconstrainedPrior:
    """The user's prior over theta, as a density over unconstrained points."""

    def __init__(self, prior: Distribution, context: Context = nullcontext) -> None:
        if not isinstance(prior, Distribution):
            raise TypeError(f"prior must be a torch distribution, such as Normal(0, 1), not {type(prior).__name__}.")
        self._prior = prior
        self._context = context
        self._shape = prior.batch_shape + prior.event_shape
        if len(self._shape) > 1:
            raise ValueError(f"prior must be over a number or a vector, but its draws have shape {list(self._shape)}.")
        constraint: Any = prior.support
        if constraint.is_discrete:
            raise ValueError("prior must be continuous, because the posterior is a transformed Gaussian.")
        # A mixture's support wraps that of its components.
        while hasattr(constraint, "base_constraint") and not isinstance(constraint, constraints.independent):
            constraint = constraint.base_constraint
        self.support = Support(constraint, self._shape.numel())
        with seeded(0, CPU):
            example = self._sample(2)
        if example.device != CPU:
            raise ValueError(f"prior must be on the CPU, but it is on {example.device}.")
        self._dtype = torch.float64
        try:
            prior.log_prob(example.double())
        except RuntimeError:  # a prior that multiplies by a matrix takes only its own dtype
            self._dtype = example.dtype

    def _sample(self, count: int) -> Tensor:
        with self._context(), redirected():
            return self._prior.sample((count,))

    def log_prob(self, points: Tensor) -> Tensor:
        """Return the log density [S] of points [S, size], with the Jacobian."""
        values, log_det = self.support.constrain(points)
        terms = self._prior.log_prob(values.reshape(-1, *self._shape).to(self._dtype))
        return terms.reshape(len(points), -1).sum(1) + log_det

    def rough_gaussian(self) -> Whitening:
        """Return a Gaussian over the points that is about as wide as the prior."""
        values = self._sample(4096).reshape(-1, self.support.dim).double()
        points, inside = self.support.unconstrain(values)
        marginals = robust_whitening(points[inside])
        covariance = torch.atleast_2d(marginals.inverse(points[inside]).clamp(-5, 5).T.cov())
        return Whitening.from_covariance(marginals.loc, covariance * marginals.scale * marginals.scale[:, None])


class Simulations(NamedTuple):
    """Unconstrained thetas with the x and z that each gave, all as flat rows. Without local variables, z is [S, 0]."""

    points: Tensor
    x: Tensor
    z: Tensor


@dataclass
class Simulator:
    """Calls the user's function, checks what it returns, and drops the rows that are not finite.

    Attributes
    ----------
    x_shape, z_shape : tuple of int
        The shapes of one row. `z_shape` is None before the first call, and where there are no local variables.
    total, failed : int
        The rows simulated so far, and how many of them were dropped.
    """

    function: Callable[[Any], Any]
    support: Support
    x_shape: tuple[int, ...]
    numpy: bool
    context: Context
    z_shape: tuple[int, ...] | None = None
    total: int = 0
    failed: int = 0

    @torch.no_grad()
    def __call__(self, proposal: Whitening, count: int) -> Simulations:
        """Return `count` finite simulations at points drawn from the Gaussian `proposal`."""
        batches: list[Simulations] = []
        succeeded = 0
        for _ in range(MAX_ATTEMPTS):
            batches.append(self._run(proposal.sample(count)))
            succeeded += len(batches[-1].x)
            if succeeded >= count:
                return Simulations(*(torch.cat(parts)[:count] for parts in zip(*batches)))
        attempted = MAX_ATTEMPTS * count
        raise RuntimeError(
            f"The simulator returned NaN or infinity in {attempted - succeeded:,} of its last {attempted:,} "
            "rows. Check it, or narrow the prior to where it works."
        )

    def _run(self, points: Tensor) -> Simulations:
        theta, _ = self.support.constrain(points)
        theta = theta.clone()  # a simulator may write to its argument
        with self.context(), redirected(self.function):
            output = self.function(theta.numpy() if self.numpy else theta)
        x, z = self._read_output(output, len(points))
        finite = x.isfinite().all(1) & z.isfinite().all(1)
        self.total += len(finite)
        self.failed += int((~finite).sum())
        return Simulations(points[finite], x[finite], z[finite])

    def _read_output(self, output: Any, count: int) -> tuple[Tensor, Tensor]:
        """Check what the simulator returned for `count` thetas, and return x and z as flat float64 rows."""
        parts = output if isinstance(output, tuple) else (output,)
        if len(parts) not in (1, 2):
            raise ValueError(f"The simulator must return x or (x, z), but it returned a tuple of {len(parts)}.")
        x = as_tensor(parts[0], "The simulator's x").detach()
        if len(parts) == 2:
            z = as_tensor(parts[1], "The simulator's z").detach()
            z_shape = tuple(z.shape[1:])
        else:
            z = torch.empty(count, 0)
            z_shape = None
        if len(x) != count or not same_shape(tuple(x.shape[1:]), self.x_shape):
            raise ValueError(
                f"The simulator's x has shape {list(x.shape)}, but {[count, *self.x_shape]} was expected: "
                "one row for each row of theta, shaped like a row of the data."
            )
        if self.total and z_shape != self.z_shape:
            raise ValueError(f"The rows of the simulator's z changed shape between calls: {self.z_shape}, {z_shape}.")
        self.z_shape = z_shape
        if len(z) != count:
            raise ValueError(f"The simulator's z has shape {list(z.shape)}, but {count} rows were expected.")
        if not z.is_floating_point():
            raise ValueError(f"The simulator's z must be continuous, but it is {z.dtype}. Return x alone.")
        return x.to(CPU, torch.float64).reshape(count, -1), z.to(CPU, torch.float64).reshape(count, z[0].numel())
