"""Likelihood-free variational inference (Tran, Ranganath and Blei 2017), for models that can only be simulated."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import check_count, check_positive, warn
from laplacebnn.core.memory import check_draws
from laplacebnn.core.posterior import Immutable, listed, outcome, summary
from laplacebnn.core.random import seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.saving.serialize import PickleOnly, State, Stateful, UserCode, check_claimed_size, user_object
from laplacebnn.data.inputs import as_tensor
from laplacebnn.variational.ratios import HIDDEN_UNITS, LocalSampler, unit_whitening
from laplacebnn.variational.rounds import CHUNK_ROWS, Rounds
from laplacebnn.variational.saved_names import from_saved_names, to_saved_names
from laplacebnn.variational.simulation import (
    NumpyState,
    Simulator,
    UnconstrainedPrior,
    quasi_random_normal,
    read_rows,
    same_shape,
)


class FittedState(nn.Module):
    """All that a fit learns. ``FittedState(**state.sizes)`` is an empty one for `load_state_dict`."""

    history: Tensor
    objective: Tensor
    converged: Tensor
    #: The numbers of simulations that were run and that failed.
    counts: Tensor

    def __init__(self, size: int, x_shape: Sequence[int], z_shape: Sequence[int] | None, steps: int) -> None:
        super().__init__()
        saved_z_shape = None if z_shape is None else list(z_shape)
        self.sizes: dict[str, Any] = {"size": size, "x_shape": list(x_shape), "steps": steps, "z_shape": saved_z_shape}
        self.q = unit_whitening(size, dense=True)
        with seeded(0, CPU):
            self.local = None if z_shape is None else LocalSampler(size, math.prod(x_shape), math.prod(z_shape))
        self.register_buffer("history", torch.zeros(steps, dtype=torch.float64))
        self.register_buffer("objective", torch.zeros((), dtype=torch.float64))
        self.register_buffer("converged", torch.tensor(False))
        self.register_buffer("counts", torch.zeros(2, dtype=torch.int64))

    @staticmethod
    def least_numel(size: int, x_shape: Sequence[int], z_shape: Sequence[int] | None, steps: int) -> int:
        """Return a lower bound on the numbers in a state of these sizes."""
        for length in (size, steps, *x_shape, *(z_shape or ())):
            check_count("Each saved size", length, minimum=0)
        local = 0 if z_shape is None else (size + math.prod(x_shape)) * (math.prod(z_shape) + HIDDEN_UNITS)
        return size**2 + steps + local


class LikelihoodFreePosterior(Immutable, Stateful):
    """A Gaussian over theta in unconstrained coordinates, and a sampler of the local variables.

    Attributes
    ----------
    mean, std : Tensor
        The mean and the standard deviation of theta, each [dim].
    objective : float
        E[ln p(theta) - ln q(theta) + sum_n r(x_n, theta)]. It estimates the ELBO only up to an unknown constant,
        so it bounds nothing and cannot compare models or fits.
    simulations, failed_simulations : int
        The rows simulated, and how many of them held NaN or infinity and were left out.
    history : tuple of float
        Minus the ratio estimator's logistic loss at each step. Chance is -2 ln 2.
    converged : bool
        Whether the last round left every parameter's mean and standard deviation about where they were.
    """

    kind = "likelihood_free"

    def __init__(self, prior: Distribution, state: FittedState) -> None:
        self._support = UnconstrainedPrior(prior).support
        if self._support.size != state.sizes["size"]:
            raise ValueError(f"prior has {self._support.size} free coordinates, but the fit had {state.sizes['size']}.")
        self.prior = prior
        self._state = state
        self.history = tuple(state.history.tolist())
        self.objective = float(state.objective)
        self.converged = bool(state.converged)
        self.simulations, self.failed_simulations = state.counts.tolist()
        with seeded(0, CPU):
            theta = self._theta(quasi_random_normal(self._support.size, 2**14))
        self._std, self._mean = torch.std_mean(theta, 0, correction=0)

    def _theta(self, noise: Tensor) -> Tensor:
        """Map standard normal draws [S, size] to draws of theta [S, dim]."""
        theta, _ = self._support.constrain(self._state.q(noise))
        return theta

    @property
    def mean(self) -> Tensor:
        return self._mean.clone()

    @property
    def std(self) -> Tensor:
        return self._std.clone()

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw theta ~ q(theta), inside the prior's support.

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.

        Returns
        -------
        Tensor [n, dim]
        """
        check_draws("n", n, self._support.size, CPU)
        with seeded(seed, CPU):
            return self._theta(self._state.q.noise(n))

    def log_prob(self, theta: Any) -> Tensor:
        """Return the log density ln q(theta), with the Jacobian of the map onto the prior's support.

        Parameters
        ----------
        theta : array [S, dim]
            A vector is one theta, or if dim is 1, S of them.

        Returns
        -------
        Tensor [S]
            It is minus infinity outside the support.
        """
        dim = self._support.dim
        values = as_tensor(theta, "theta").to(CPU, torch.float64)
        if values.ndim == 1:
            values = values[:, None] if dim == 1 else values[None]
        if values.shape[1:] != (dim,):
            raise ValueError(f"theta has shape {list(values.shape)}, but [S, {dim}] was expected.")
        if values.isnan().any():
            raise ValueError("theta holds NaN.")
        points, inside = self._support.unconstrain(values)
        _, log_det = self._support.constrain(points)
        return (self._state.q.log_prob(points) - log_det).where(inside, -math.inf)

    @torch.no_grad()
    def sample_local(self, x: Any, n: int, *, seed: int | None = None) -> Tensor:
        """Draw each row's local variables, z_n ~ q(z | x_n, theta) with theta ~ q(theta).

        The rows of one draw share a theta: the one that `sample` gives with the same `n` and `seed`.

        Parameters
        ----------
        x : array [N, ...]
            Rows of the fitted shape. They need not be the training rows.
        n : int
            The number of draws.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.

        Returns
        -------
        Tensor [n, N, ...]
            The last axes are the shape of one row of the simulator's z.
        """
        state = self._state
        rows = read_rows(x)
        if state.local is None:
            raise ValueError("This model has no local variables. Have the simulator return (x, z).")
        check_draws("n", n, len(rows) * math.prod(state.sizes["z_shape"]), CPU)
        if not same_shape(tuple(rows.shape[1:]), tuple(state.sizes["x_shape"])):
            raise ValueError(f"x has shape {list(rows.shape)}, but rows of {state.sizes['x_shape']} were expected.")
        n_rows = len(rows)
        rows = rows.reshape(n_rows, -1)
        with seeded(seed, CPU):
            points = state.q.sample(n)
            # Each index stands for one pair of a draw and a row.
            chunks = torch.arange(n * n_rows).split(CHUNK_ROWS)
            z = torch.cat([state.local(points[index // n_rows], rows[index % n_rows]) for index in chunks])
        return z.reshape(n, n_rows, *state.sizes["z_shape"])

    def __repr__(self) -> str:
        lines = {
            "mean": listed(self._mean),
            "std": listed(self._std),
            "simulations": f"{self.simulations:,}, of which {self.failed_simulations:,} failed",
        }
        return summary(f"Likelihood-free posterior ({outcome(self.converged)})", lines)

    def to_state(self) -> State:
        return super().to_state() | {
            "sizes": self._state.sizes,
            "state": to_saved_names(self._state.state_dict()),
            "mean": self.mean,
            "prior": PickleOnly(self.prior),
        }

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        check_claimed_size(FittedState.least_numel(**state["sizes"]), state["state"])
        fitted = FittedState(**state["sizes"])
        fitted.load_state_dict(from_saved_names(state["state"]))
        posterior = cls(user_object(state, user_code, "prior", "the prior"), fitted.requires_grad_(False))
        # A prior with another support maps the same Gaussian to another mean.
        if not ((posterior.mean - state["mean"].cpu()).abs() <= 0.1 * posterior.std).all():
            raise ValueError("prior= is not the prior that was fitted with: its support differs.")
        return posterior


@dataclass(frozen=True)
class LikelihoodFree:
    """Variational inference for independent rows x_n ~ p(x | theta), given only a simulator.

    Each round trains r(x, theta) = ln [p(x | theta) / m(x)] by the logistic loss. Its thetas come from a proposal, and
    m(x) is the marginal of their simulations. Then q(theta) maximises
    E[ln p(theta) - ln q(theta) + sum_n r(x_n, theta)], and the proposal moves to a widened q.

    Parameters
    ----------
    prior : torch.distributions.Distribution
        Continuous, over a number or a vector. It may be constrained.
    simulator : callable
        Maps float64 theta [S, dim] to one row of x each, [S, ...], or to a tuple (x, z) with continuous local
        variables z [S, ...]. It need not be differentiable.
    numpy : bool
        Whether the simulator takes an array instead of a tensor. It may return either.
    samples : int
        The simulations in each step.
    steps : int
        The length of the first two full rounds together. Further rounds double the total, up to eight times `steps`,
        until every parameter has settled. Each short round before them is an eighth as long, and the local fit half.
    learning_rate : float
        Adam's learning rate for the networks.

    Examples
    --------
    >>> def simulator(theta):
    ...     return theta + torch.randn_like(theta)
    >>> x = np.random.default_rng(0).normal(1.0, 1.0, (20, 1))
    >>> method = lb.variational.LikelihoodFree(torch.distributions.Normal(0.0, 2.0), simulator, samples=64, steps=400)
    >>> method.fit(x).mean.round().tolist()
    [1.0]
    """

    prior: Distribution
    simulator: Callable[[Any], Any]
    _: KW_ONLY
    numpy: bool = False
    samples: int = 512
    steps: int = 2000
    learning_rate: float = 0.005

    def __post_init__(self) -> None:
        UnconstrainedPrior(self.prior)
        if not callable(self.simulator):
            raise TypeError(f"simulator must be a function of theta, not {type(self.simulator).__name__}.")
        check_count("samples", self.samples, minimum=16)
        check_count("steps", self.steps)
        check_positive("learning_rate", self.learning_rate)

    def fit(self, x: Any, *, seed: int | None = 0, progress: bool = True) -> LikelihoodFreePosterior:
        """Infer theta, and any local variables, from independent rows.

        Parameters
        ----------
        x : array [N, ...]
            Each row has the shape of one row of the simulator's x.
        seed : int or None
            It also covers what the simulator draws from torch and from `np.random`. None seeds nothing.
        progress : bool
            Show a bar once a round has lasted more than a moment.

        Returns
        -------
        LikelihoodFreePosterior
        """
        with differentiable(), seeded(seed, CPU):
            return LikelihoodFreePosterior(self.prior, self._fit_state(read_rows(x), progress))

    def _fit_state(self, x: Tensor, progress: bool) -> FittedState:
        numpy_state = NumpyState()
        prior = UnconstrainedPrior(self.prior, numpy_state.installed)
        check_draws("samples", self.samples, prior.support.size + x[0].numel(), CPU)
        simulator = Simulator(self.simulator, prior.support, tuple(x.shape[1:]), self.numpy, numpy_state.installed)
        flat_rows = x.reshape(len(x), -1)
        rounds = Rounds(prior, simulator, flat_rows, self.samples, self.steps, self.learning_rate, progress)
        q, objective, converged = rounds.fit_global()
        state = FittedState(prior.support.size, simulator.x_shape, simulator.z_shape, len(rounds.history))
        if state.local is not None:
            converged &= rounds.fit_local(state.local, q)
        if simulator.failed:
            warn(
                f"{simulator.failed:,} of {simulator.total:,} simulations gave NaN or infinity and were left out, so "
                "the likelihood is that of a row given that it succeeds. Keep the prior away from where the simulator "
                "always fails."
            )
        state.q = q
        state.counts = torch.tensor([simulator.total, simulator.failed])
        state.history = x.new_tensor(rounds.history)
        state.objective = x.new_tensor(objective)
        state.converged = torch.tensor(converged)
        return state.requires_grad_(False)
