"""The variational autoencoder, with a flow posterior (Rezende and Mohamed 2015)."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from laplacebnn.core.devices import CPU, as_device
from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.core.posterior import Immutable
from laplacebnn.core.runtime import differentiable, seeded
from laplacebnn.data.inputs import as_tensor, check_finite
from laplacebnn.likelihoods.bernoulli import Bernoulli
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.model.network import copy_module
from laplacebnn.variational.autoencoder import Autoencoder
from laplacebnn.variational.flows import FlowFamily, Planar, Radial
from laplacebnn.variational.training import Schedule, check_options, train, with_gradient
from laplacebnn.variational.unlabelled import HELD_SHARE, Rows

POSTERIORS = {"diagonal": None, "planar": Planar(), "radial": Radial()}
#: The steps over which the KL term is faded in, and the least wait for a better held-out bound.
ANNEALING, PATIENCE = 300, 500
#: A query decodes this many batches of draws at once.
DRAWS = 8


def _log_weights(network: Autoencoder, x: Tensor, samples: int, size: int) -> Iterator[Tensor]:
    posterior = network.posterior(x)
    for draws in _pieces(samples, DRAWS * size // len(x)):
        yield torch.add(*network.terms(x, posterior, draws))


def _bound(network: Autoencoder, x: Tensor, samples: int, size: int) -> Tensor:
    return sum((part.sum(0) for part in _log_weights(network, x, samples, size)), x.new_zeros(len(x))) / samples


def _pieces(total: int, most: int) -> Iterator[int]:
    return (min(most, total - done) for done in range(0, total, most))


class _Watch:
    """Follows the bound on held-out rows, and keeps the state that did best."""

    def __init__(self, network: Autoencoder, rows: Tensor, size: int) -> None:
        self._network, self._rows, self._size = network, rows, size
        self._best, self._state, self._since = self._score(), self._snapshot(), 0
        self.stalled = False

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self._network.state_dict().items()}

    @torch.no_grad()
    def _score(self) -> Tensor:
        network, samples = self._network.eval(), -(-1000 // len(self._rows))
        # The same noise each time, so that two states are compared in pairs.
        with seeded(0, network.centre.device):
            parts = [_bound(network, x.to(network.centre), samples, self._size) for x in self._rows.split(self._size)]
        network.train()
        return torch.cat(parts).nan_to_num(-1e18, -1e18, -1e18).double()

    def __call__(self, step: int) -> None:
        score = self._score()
        if (score - self._best).mean() > 0.002:
            self._best, self._state, self._since = score, self._snapshot(), step
        elif not self.stalled and step - max(self._since, ANNEALING) >= max(PATIENCE, step // 3):
            self.stalled = True
            self.rewind()

    def rewind(self) -> None:
        """Go back to the best state, unless its lead is within a standard error."""
        lead = self._best - self._score()
        if lead.mean() > lead.std(correction=0) / len(lead) ** 0.5:
            self._network.load_state_dict(self._state)


@dataclass(frozen=True, kw_only=True)
class _UntilStalled(Schedule):
    watch: _Watch

    def level(self, means: Sequence[float]) -> bool:
        return self.watch.stalled


@dataclass(frozen=True)
class VAE:
    """A variational autoencoder: z ~ N(0, I), x ~ p(x | decoder(z)), and q(z | x) from an encoder.

    Parameters
    ----------
    latent : int
        The length of z.
    encoder : torch.nn.Module, optional
        Maps rows [B, ...] to features [B, ...]. A linear head is added, which gives the mean, the scale and the
        flow's parameters.
    decoder : torch.nn.Module, optional
        Maps z [B, latent] to logits or means, shaped like the rows or flat. Both modules are copied.
    likelihood : {"bernoulli", "gaussian"}, Bernoulli or Gaussian
        "gaussian" learns the noise, and `Gaussian(beta)` fixes it.
    posterior : {"diagonal", "planar", "radial"}, Planar or Radial
    hidden : int or sequence of int, optional
        The widths of the default encoder, which the default decoder mirrors. By default there are two layers as
        wide as a row, from 64 to 256.
    steps : int, optional
        Train on every row for this many steps. By default, hold some rows out and stop when their bound does.
    """

    latent: int
    _: KW_ONLY
    encoder: nn.Module | None = field(default=None, repr=False)
    decoder: nn.Module | None = field(default=None, repr=False)
    likelihood: str | Bernoulli | Gaussian = "bernoulli"
    posterior: str | FlowFamily = "diagonal"
    hidden: Sequence[int] | int | None = None
    batch_size: int = 128
    steps: int | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        check_count("latent", self.latent)
        check_count("batch_size", self.batch_size)
        check_options(self.learning_rate, steps=self.steps)
        if not isinstance(self.likelihood, Bernoulli | Gaussian):
            check_choice("likelihood", self.likelihood, ("bernoulli", "gaussian"), "Bernoulli(), Gaussian(beta)")
        if not isinstance(self.posterior, FlowFamily):
            check_choice("posterior", self.posterior, POSTERIORS, "Planar(layers), Radial(layers)")
        for name, module in (("encoder", self.encoder), ("decoder", self.decoder)):
            if module is not None and not isinstance(module, nn.Module):
                raise TypeError(f"{name} must be a torch.nn.Module, not {type(module).__name__}.")
        if self.hidden is not None:
            widths: Any = [self.hidden] if isinstance(self.hidden, numbers.Number | str) else self.hidden
            object.__setattr__(self, "hidden", tuple(widths))
            for width in widths:
                check_count("Each width in hidden", width)

    def _network(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> Autoencoder:
        """An untrained network, on copies of the user's modules."""
        # Copied together, so that tied weights stay tied.
        own: Any = copy_module(nn.ModuleList([self.encoder, self.decoder]))  # type: ignore[list-item]
        flow = self.posterior if isinstance(self.posterior, FlowFamily) else POSTERIORS[self.posterior]
        hidden: Any = (min(max(math.prod(shape), 64), 256),) * 2 if self.hidden is None else self.hidden
        like = torch.empty(0, dtype=dtype, device=device)
        encoder, decoder = own.to(like.device)
        return Autoencoder(tuple(shape), self.latent, encoder, decoder, self.likelihood, flow, hidden, like)

    def _place(self, rows: Rows) -> tuple[torch.dtype, torch.device]:
        """That of the user's modules, or else of the data."""
        modules = [module for module in (self.encoder, self.decoder) if module is not None]
        for tensors in (nn.Module.parameters, nn.Module.buffers):
            places = {(t.dtype, t.device) for module in modules for t in tensors(module) if t.is_floating_point()}
            if len(places) > 1:
                listed = " and ".join(sorted(f"{dtype} on {device}" for dtype, device in places))
                raise ValueError(f"The encoder and decoder must have one dtype and device, but they hold {listed}.")
            if places:
                return places.pop()
        return torch.float64 if rows.dtype == torch.float64 else torch.float32, rows.device

    def fit(self, x: Any, *, seed: int | None = 0, progress: bool = True) -> "FittedVAE":
        """Train on rows of any one shape: a tensor, an array, a data frame, or a loader, whose labels are ignored."""
        with differentiable(), seeded(seed, CPU):
            rows = Rows(x)
            rows.keep()
            dtype, device = self._place(rows)
            with seeded(seed, device), seeded(seed, rows.device):
                return self._fit(self._network(rows.shape, dtype, device), rows, progress)

    def _fit(self, network: Autoencoder, rows: Rows, progress: bool) -> "FittedVAE":
        count = network.standardise(rows.checked(self.batch_size, network.centre, network.binary))
        if self.steps is None and count < HELD_SHARE:
            raise ValueError(f"x has {count} rows, too few to hold any out. Pass at least {HELD_SHARE}, or set steps.")
        batches, held = rows.split(count, self.batch_size, hold=self.steps is None)
        annealing = min(ANNEALING, (self.steps or math.inf) / 5)

        def objective(step: int) -> Tensor:
            x = next(batches).to(network.centre)
            fit, ratio = (term.mean() for term in network.terms(x, network.posterior(x), 1))
            return fit + ratio if step >= annealing else with_gradient(fit + ratio, fit + step / annealing * ratio)

        groups = [([parameter for parameter in network.train().parameters() if parameter.requires_grad], 1.0)]
        rate = self.learning_rate or 0.003
        if held is None:
            run = train(
                "VAE", groups, objective, Schedule(rate=rate, steps=self.steps, warmup=int(annealing)), progress
            )
        else:
            watch = _Watch(network, held, self.batch_size)
            schedule = _UntilStalled(rate=rate, cooling=PATIENCE, watch=watch)
            run = train("VAE", groups, objective, schedule, progress, watch)
            watch.rewind()
        network.zero_grad()
        return FittedVAE(self, network, run.history, run.converged, rows.columns)


class FittedVAE(Immutable):
    """A trained `VAE`. Its methods take x in any form that `fit` does, and return detached tensors.

    Attributes
    ----------
    options : VAE
    network : torch.nn.Module
        All the fitted state. Its `encoder` and `decoder` are the trained copies.
    history : tuple of float
        Each step's ELBO per row of its batch, without the annealing.
    converged : bool
    columns : tuple of str or None
        The names of the data frame's columns.
    """

    def __init__(
        self,
        options: VAE,
        network: Autoencoder,
        history: Sequence[float],
        converged: bool,
        columns: Sequence[str] | None = None,
    ) -> None:
        self.options, self.network = options, network.eval()
        self.history, self.converged, self.columns = tuple(history), converged, tuple(columns or ()) or None

    def to(self, device: torch.device | str | int) -> "FittedVAE":
        """This VAE on another device."""
        network: Any = copy_module(self.network, as_device(device))
        return FittedVAE(self.options, network, self.history, self.converged, self.columns)

    @torch.no_grad()
    def _each(self, x: Any, seed: int | None, answer: Callable[[Tensor], Tensor]) -> Tensor:
        network = self.network
        with seeded(seed, network.centre.device):
            rows = Rows(x)
            if rows.shape != network.shape:
                raise ValueError(f"The rows of x have shape {rows.shape}, but the VAE was fitted to {network.shape}.")
            if rows.columns and self.columns and rows.columns != self.columns:
                raise ValueError(f"x has the columns {rows.columns}, but the VAE was fitted to {self.columns}.")
            return torch.cat([*map(answer, rows.checked(self.options.batch_size, network.centre, network.binary))])

    def _average(self, x: Any, samples: int, seed: int | None, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Over q(z | x). Every row has the same noise, in opposite pairs, so its answer depends on no other row."""
        check_count("samples", samples)
        with seeded(seed, self.network.centre.device):
            half = self.network.centre.new_empty(-(-samples // 2), 1, self.network.latent).normal_()
        noise = torch.cat([half, -half])

        def answer(x: Tensor) -> Tensor:
            posterior = self.network.posterior(x)
            sums = (function(self.network.draw(posterior, part)[0]).sum(0) for part in noise.split(DRAWS))
            return sum(sums, x.new_zeros(())) / len(noise)

        return self._each(x, seed, answer)

    def encode(self, x: Any, *, samples: int = 64, seed: int | None = 0) -> Tensor:
        """The mean of q(z | x), [N, latent]. It is exact for a diagonal posterior."""
        return self._average(x, samples, seed, lambda z: z)

    def reconstruct(self, x: Any, *, samples: int = 16, seed: int | None = 0) -> Tensor:
        """The decoder's probabilities or means, averaged over q(z | x), in the shape of x."""
        return self._average(x, samples, seed, self.network.mean)

    def sample(self, x: Any, n: int, *, seed: int | None = None) -> Tensor:
        """Draws from q(z | x), [n, N, latent]."""
        check_count("n", n)
        network = self.network

        def answer(x: Tensor) -> Tensor:
            return network.draw(network.posterior(x), x.new_empty(n, len(x), network.latent).normal_())[0].movedim(0, 1)

        return self._each(x, seed, answer).movedim(0, 1)

    @torch.no_grad()
    def decode(self, z: Any) -> Tensor:
        """The probabilities or means of x [N, ...], given z [N, latent]."""
        z = as_tensor(z, "z").to(self.network.centre)
        if z.shape[1:] != (self.network.latent,):
            raise ValueError(f"z must have shape [rows, {self.network.latent}], but it has {tuple(z.shape)}.")
        check_finite(z, "z")
        return torch.cat([*map(self.network.mean, z.split(self.options.batch_size))])

    @torch.no_grad()
    def generate(self, n: int, *, noise: bool = True, seed: int | None = None) -> Tensor:
        """New rows [n, ...] from the model, or without `noise` their probabilities or means."""
        check_count("n", n)
        network = self.network
        with seeded(seed, network.centre.device):
            mean = self.decode(network.centre.new_empty(n, network.latent).normal_())
            if not noise:
                return mean
            return mean.bernoulli() if network.binary else torch.normal(mean, network.noise.reshape(network.shape))

    def elbo(self, x: Any, *, samples: int = 16, seed: int | None = 0) -> Tensor:
        """An unbiased estimate of each row's lower bound on ln p(x), [N]."""
        check_count("samples", samples)
        return self._each(x, seed, lambda x: _bound(self.network, x, samples, self.options.batch_size))

    def log_prob(self, x: Any, *, samples: int = 200, seed: int | None = 0) -> Tensor:
        """ln p(x) of each row [N], by importance sampling from q. Its mean rises with `samples` to the true value."""
        check_count("samples", samples)

        def answer(x: Tensor) -> Tensor:
            total = x.new_full((len(x),), -math.inf)
            for part in _log_weights(self.network, x, samples, self.options.batch_size):
                total = total.logaddexp(part.logsumexp(0))
            return total - math.log(samples)

        return self._each(x, seed, answer)

    def __repr__(self) -> str:
        network = self.network
        posterior = f"{network.flow.name} flow of {network.flow.layers} layers" if network.flow else "diagonal"
        return (
            f"VAE: {'Bernoulli' if network.binary else 'Gaussian'} rows of shape {network.shape}, "
            f"{network.latent} latent, {posterior}; "
            f"{'converged' if self.converged else 'not converged'} after {len(self.history):,} steps"
        )
