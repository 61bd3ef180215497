"""The variational autoencoder, with a flow posterior (Rezende and Mohamed 2015)."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from laplacebnn.core.buffers import concatenate
from laplacebnn.core.devices import CPU, as_device, check_device
from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.core.memory import check_draws
from laplacebnn.core.posterior import Immutable, outcome
from laplacebnn.core.random import generator_on, normal, seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.saving.serialize import (
    PickleOnly,
    State,
    Stateful,
    UserCode,
    check_claimed_size,
    load_weights,
    option_fields,
    user_object,
)
from laplacebnn.data.inputs import as_tensor, check_finite
from laplacebnn.likelihoods.bernoulli import Bernoulli
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.networks.network import copy_module
from laplacebnn.variational.autoencoder import BATCHES_PER_QUERY, POSTERIORS, Autoencoder
from laplacebnn.variational.flows import FlowFamily
from laplacebnn.variational.training import check_options
from laplacebnn.variational.unlabelled import Rows
from laplacebnn.variational.vae_training import train_autoencoder


@dataclass(frozen=True)
class VAE:
    """A variational autoencoder: z ~ N(0, I), x ~ p(x | decoder(z)), and q(z | x) from an encoder.

    `fit` maximises the mean over the rows of the ELBO, E_q[ln p(x | z) + ln p(z) - ln q(z | x)].

    Parameters
    ----------
    latent : int
        The dimension of z.
    encoder : torch.nn.Module, optional
        Maps rows [B, ...] to features [B, ...]. A linear head is added, which gives the mean, the scale and the
        flow's parameters.
    decoder : torch.nn.Module, optional
        Maps z [B, latent] to logits or means, shaped like the rows or flat. Both modules are copied.
    likelihood : {"bernoulli", "gaussian"}, Bernoulli or Gaussian
        "gaussian" learns the noise, and `Gaussian(beta)` fixes it.
    posterior : {"diagonal", "planar", "radial"}, Planar or Radial
        The form of q(z | x): a diagonal Gaussian, alone or followed by a normalising flow.
    hidden : int or sequence of int, optional
        The widths of the default encoder, which the default decoder mirrors. By default there are two layers as
        wide as a row, from 64 to 256.
    batch_size : int
        The rows in one step of training, and in one batch of a query.
    steps : int, optional
        Train on every row for this many steps. By default, hold some rows out and stop when their ELBO stops rising.
    learning_rate : float, optional
        Adam's learning rate, by default 0.003.

    Examples
    --------
    >>> x = np.random.default_rng(0).random((200, 6)) < 0.3
    >>> vae = lb.variational.VAE(2, hidden=8, steps=600).fit(x)
    >>> vae.encode(x).shape, vae.generate(5, seed=0).shape
    (torch.Size([200, 2]), torch.Size([5, 6]))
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
        if isinstance(self.likelihood, Gaussian) and self.likelihood.needs_sigma:
            raise ValueError("A VAE's rows have no known errors, so its Gaussian needs a finite beta.")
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

    def fit(self, x: Any, *, seed: int | None = 0, progress: bool = True) -> "FittedVAE":
        """Train on unlabelled rows.

        Parameters
        ----------
        x : array [N, ...], data frame or loader
            Rows of any one shape. A loader's labels are ignored. Under a Bernoulli likelihood each value is 0 or 1.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.
        progress : bool
            Show a bar once the fit has lasted more than a moment.

        Returns
        -------
        FittedVAE
            The options and the user's modules are left as they were.
        """
        with differentiable(), seeded(seed, CPU):
            rows = Rows(x)
            rows.cache()
            dtype, device = _dtype_and_device(self, rows)
            check_device(device)
            with seeded(seed, device), seeded(seed, rows.device):
                network = Autoencoder(self, rows.shape, torch.empty(0, dtype=dtype, device=device))
                run = train_autoencoder(network, rows, self.batch_size, self.steps, self.learning_rate, progress)
        return FittedVAE(self, network.eval(), run.history, run.converged, rows.columns or None)


def _user_modules(vae: VAE) -> dict[str, nn.Module]:
    """Return the encoder and the decoder by name, if the user gave them."""
    modules = {"encoder": vae.encoder, "decoder": vae.decoder}
    return {name: module for name, module in modules.items() if module is not None}


def _least_numel(vae: VAE, size: int) -> int:
    """Return a lower bound on the weights that an `Autoencoder` makes for rows of `size` values."""
    hidden: Any = vae.hidden or ()
    flow_layers = vae.posterior.layers if isinstance(vae.posterior, FlowFamily) else 0
    head_outputs = (2 + flow_layers) * vae.latent
    encoder_widths = [size, *hidden, head_outputs] if vae.encoder is None else [1, head_outputs]
    decoder_widths = [vae.latent, *hidden[::-1], size] if vae.decoder is None else [1, size]
    return sum(map(math.prod, [*pairwise(encoder_widths), *pairwise(decoder_widths)]))


def _dtype_and_device(vae: VAE, rows: Rows) -> tuple[torch.dtype, torch.device]:
    """Return the dtype and device of the user's parameters, or else of their buffers, or else of the data."""
    modules = _user_modules(vae).values()
    parameters = [parameter for module in modules for parameter in module.parameters()]
    buffers = [buffer for module in modules for buffer in module.buffers()]
    for tensors in (parameters, buffers):
        found = {(tensor.dtype, tensor.device) for tensor in tensors if tensor.is_floating_point()}
        if len(found) > 1:
            listed = " and ".join(sorted(f"{dtype} on {device}" for dtype, device in found))
            raise ValueError(f"The encoder and decoder must have one dtype and device, but they hold {listed}.")
        if found:
            return found.pop()
    dtype = torch.float64 if rows.dtype == torch.float64 else torch.float32
    return dtype, rows.device


@dataclass(eq=False, repr=False)
class FittedVAE(Immutable, Stateful):
    """A trained `VAE`. Its methods take x in any form that `fit` does, and return detached tensors.

    Attributes
    ----------
    options : VAE
    network : torch.nn.Module
        All the fitted state. Its `encoder` and `decoder` are the trained copies.
    history : tuple of float
        The mean ELBO of each step's batch, without the annealing.
    converged : bool
    columns : tuple of str or None
        The column names, if it was fitted to a data frame.
    """

    kind = "vae"
    options: VAE
    network: Autoencoder
    history: tuple[float, ...]
    converged: bool
    columns: tuple[str, ...] | None

    def to(self, device: torch.device | str | int) -> "FittedVAE":
        """Return a copy of this VAE on another device.

        Parameters
        ----------
        device : torch.device, str or int
            Such as "cuda" or "cpu".
        """
        network: Any = copy_module(self.network, as_device(device))
        return replace(self, network=network)

    @torch.no_grad()
    def _map_batches(self, function: Callable[[Tensor], Tensor], x: Any, seed: int | None) -> Tensor:
        """Check `x` against the fit, apply `function` to each batch of it, and concatenate the results."""
        network = self.network
        with seeded(seed, network.centre.device):
            rows = Rows(x, ordered=True)
            if rows.shape != network.shape:
                raise ValueError(f"The rows of x have shape {rows.shape}, but the VAE was fitted to {network.shape}.")
            if rows.columns and self.columns and rows.columns != self.columns:
                raise ValueError(f"x has the columns {rows.columns}, but the VAE was fitted to {self.columns}.")
            batches = rows.checked(self.options.batch_size, network.centre, network.binary)
            return concatenate(map(function, batches))

    def _expectation(self, function: Callable[[Tensor], Tensor], x: Any, samples: int, seed: int | None) -> Tensor:
        """Estimate the mean of `function(z)` under q(z | x) for each row, by antithetic sampling.

        All rows share the same noise, so one row's answer does not depend on the others.
        """
        network = self.network
        check_draws("samples", samples, network.latent, network.centre.device)
        with seeded(seed, network.centre.device):
            half = normal(network.centre, math.ceil(samples / 2), 1, network.latent)
        noise = torch.cat([half, -half])

        def batch_expectation(batch: Tensor) -> Tensor:
            posterior = network.posterior(batch)
            total = batch.new_zeros(())
            for chunk in noise.split(BATCHES_PER_QUERY):
                z, _ = network.reparameterise(posterior, chunk)
                total = total + function(z).sum(0)
            return total / len(noise)

        return self._map_batches(batch_expectation, x, seed)

    def encode(self, x: Any, *, samples: int = 64, seed: int | None = 0) -> Tensor:
        """Return each row's code: the mean of q(z | x).

        Parameters
        ----------
        x : array [N, ...]
            Rows of the fitted shape, in any form that `VAE.fit` takes.
        samples : int
            The antithetic draws in the mean. For a diagonal posterior any number gives it exactly.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.

        Returns
        -------
        Tensor [N, latent]
        """
        return self._expectation(lambda z: z, x, samples, seed)

    def reconstruct(self, x: Any, *, samples: int = 16, seed: int | None = 0) -> Tensor:
        """Return the decoder's probabilities or means E[x | z], averaged over q(z | x).

        Parameters
        ----------
        x : array [N, ...]
            Rows of the fitted shape, in any form that `VAE.fit` takes.
        samples : int
            The draws of z for each row.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.

        Returns
        -------
        Tensor [N, ...]
            In the shape of x.
        """
        return self._expectation(self.network.mean, x, samples, seed)

    def sample(self, x: Any, n: int, *, seed: int | None = None) -> Tensor:
        """Draw codes z ~ q(z | x).

        Parameters
        ----------
        x : array [N, ...]
            Rows of the fitted shape, in any form that `VAE.fit` takes.
        n : int
            The draws for each row.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.

        Returns
        -------
        Tensor [n, N, latent]
        """
        network = self.network

        def sample_batch(batch: Tensor) -> Tensor:
            check_draws("n", n, len(batch) * network.latent, batch.device)
            posterior = network.posterior(batch)
            z, _ = network.reparameterise(posterior, normal(batch, n, len(batch), network.latent))
            return z.movedim(0, 1)  # Batches are concatenated along the first axis.

        return self._map_batches(sample_batch, x, seed).movedim(0, 1)

    @torch.no_grad()
    def decode(self, z: Any) -> Tensor:
        """Return E[x | z]: the probabilities of binary rows, or the means of real ones.

        Parameters
        ----------
        z : array [N, latent]

        Returns
        -------
        Tensor [N, ...]
            Rows of the fitted shape.
        """
        z = as_tensor(z, "z").to(self.network.centre)
        if z.shape[1:] != (self.network.latent,):
            raise ValueError(f"z must have shape [rows, {self.network.latent}], but it has {tuple(z.shape)}.")
        check_finite(z, "z")
        return concatenate(map(self.network.mean, z.split(self.options.batch_size)), len(z))

    @torch.no_grad()
    def generate(self, n: int, *, noise: bool = True, seed: int | None = None) -> Tensor:
        """Draw new rows from the model: z ~ N(0, I), and then x ~ p(x | z).

        Parameters
        ----------
        n : int
            The number of rows.
        noise : bool
            If False, return E[x | z] in place of a draw of x.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.

        Returns
        -------
        Tensor [n, ...]
        """
        network = self.network
        check_draws("n", n, math.prod(network.shape), network.centre.device)
        with seeded(seed, network.centre.device):
            mean = self.decode(normal(network.centre, n, network.latent))
            if not noise:
                return mean
            if network.binary:
                return mean.bernoulli(generator=generator_on(mean.device))
            return torch.normal(mean, network.noise.reshape(network.shape), generator=generator_on(mean.device))

    def elbo(self, x: Any, *, samples: int = 16, seed: int | None = 0) -> Tensor:
        """Estimate each row's lower bound on ln p(x), E_q[ln p(x, z) - ln q(z | x)], without bias.

        Parameters
        ----------
        x : array [N, ...]
            Rows of the fitted shape, in any form that `VAE.fit` takes.
        samples : int
            The draws of z for each row.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.

        Returns
        -------
        Tensor [N]
        """
        check_count("samples", samples)
        return self._map_batches(lambda batch: self.network.elbo(batch, samples, self.options.batch_size), x, seed)

    def log_prob(self, x: Any, *, samples: int = 200, seed: int | None = 0) -> Tensor:
        """Estimate each row's ln p(x) by importance sampling: ln of the mean of p(x, z) / q(z | x) over z ~ q(z | x).

        The estimate is too low on average, and its bias vanishes as `samples` grows.

        Parameters
        ----------
        x : array [N, ...]
            Rows of the fitted shape, in any form that `VAE.fit` takes.
        samples : int
            The draws of z for each row.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.

        Returns
        -------
        Tensor [N]
        """
        check_count("samples", samples)
        return self._map_batches(lambda batch: self.network.log_prob(batch, samples, self.options.batch_size), x, seed)

    def to_state(self) -> State:
        options = option_fields(self.options)
        del options["encoder"], options["decoder"]
        user_modules = _user_modules(self.options)
        return super().to_state() | {
            "converged": self.converged,
            "history": torch.tensor(self.history, dtype=torch.float64, device=CPU),
            "options": options,
            "own": list(user_modules),
            "shape": tuple(self.network.shape),
            "columns": self.columns,
            "state": self.network.state_dict(),
            **{name: PickleOnly(module) for name, module in user_modules.items()},
            # The user may have changed their modules since the fit, so a pickle rebuilds from the trained copies.
            "trained_modules": PickleOnly({name: getattr(self.network, name) for name in user_modules}),
        }

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        user_modules = {name: user_object(state, user_code, name, f"your {name}") for name in state["own"]}
        options = VAE(**state["options"], **user_modules)
        like = state["state"]["centre"]
        if math.prod(state["shape"]) != len(like):
            raise ValueError(f"The saved VAE claims rows of shape {state['shape']}, which its tensors do not match.")
        check_claimed_size(_least_numel(options, len(like)), state["state"])
        template = replace(options, **state.get("trained_modules", {}))
        network = Autoencoder(template, tuple(state["shape"]), like)
        load_weights(network, state["state"], "= or ".join(user_modules))
        return cls(options, network.eval(), tuple(state["history"].tolist()), state["converged"], state["columns"])

    def __repr__(self) -> str:
        network = self.network
        likelihood = "Bernoulli" if network.binary else "Gaussian"
        posterior = f"{network.flow.name} flow of {network.flow.layers} layers" if network.flow else "diagonal"
        return (
            f"VAE: {likelihood} rows of shape {network.shape}, {network.latent} latent, {posterior}; "
            f"{outcome(self.converged)} after {len(self.history):,} steps"
        )
