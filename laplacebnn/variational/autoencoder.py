"""The networks of a VAE and all of its fitted state, in one module.

In shapes, B counts rows, S counts samples of z, and `size` is the number of values in one row.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from laplacebnn.core.random import normal, redirected
from laplacebnn.likelihoods.bernoulli import Bernoulli
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.networks.mlp import mlp
from laplacebnn.networks.network import copy_module
from laplacebnn.variational.family import log_softplus
from laplacebnn.variational.flows import FlowFamily, Planar, Radial

POSTERIORS = {"diagonal": None, "planar": Planar(), "radial": Radial()}
#: The floor on the learned noise, in standard deviations of the data. Without it, a constant column has no optimum.
MIN_NOISE = 1e-3
#: Multiplies the raw noise. Adam moves a parameter by about its learning rate per step, which is too slow for a scale
#: that spans orders of magnitude.
RAW_NOISE_GAIN = 4
#: A query decodes about this many batches of samples at once.
BATCHES_PER_QUERY = 8


def _example_output(name: str, module: nn.Module, example: Tensor) -> Tensor:
    """Run the user's encoder or decoder on `example`, and check that it returns one tensor with the same rows."""
    try:
        with torch.no_grad(), redirected(module):
            output: Any = module.eval()(example)
    except (RuntimeError, IndexError, ValueError) as error:
        shape = ", ".join(["rows", *map(str, example.shape[1:])])
        raise ValueError(f"The {name} must take a {example.dtype} tensor [{shape}], but it failed: {error}") from error
    if not isinstance(output, Tensor) or output.shape[:1] != (len(example),) or not output.numel():
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        wanted = "features [rows, ...]; the VAE adds the mean and scale" if name == "encoder" else "rows shaped like x"
        raise ValueError(f"The {name} returned {found} for {len(example)} rows. It must return one tensor of {wanted}.")
    return output


class Autoencoder(nn.Module):
    """The approximate posterior q(z | x) and the likelihood p(x | z), under the prior z ~ N(0, I).

    A default encoder or decoder works on standardised rows, and a user's works on the rows as they are. Saved files
    and pickles hold the names of this module's attributes.

    Parameters
    ----------
    options : VAE
        Its encoder and decoder are copied.
    shape : tuple of int
        The shape of one row.
    like : Tensor
        Gives the dtype and device.

    Attributes
    ----------
    centre, spread : Tensor [size]
        The mean and the standard deviation of the training rows.
    binary : bool
        Whether the likelihood is Bernoulli.
    flow : FlowFamily or None
        The flow that follows the diagonal Gaussian in q.
    head : torch.nn.Linear
        Maps the encoder's features to the parameters of q.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, options: Any, shape: tuple[int, ...], like: Tensor) -> None:
        super().__init__()
        # The user's modules are copied together, so that tied weights stay tied.
        copies: Any = copy_module(nn.ModuleList([options.encoder, options.decoder]))
        encoder, decoder = copies.to(like.device)
        likelihood = options.likelihood
        self.shape = shape
        self.latent = options.latent
        self.flow: FlowFamily | None = POSTERIORS.get(options.posterior, options.posterior)
        self.binary = likelihood == "bernoulli" or isinstance(likelihood, Bernoulli)
        self.default_encoder = encoder is None
        self.default_decoder = decoder is None
        size = math.prod(shape)
        default_width = min(max(size, 64), 256)
        hidden = (default_width, default_width) if options.hidden is None else options.hidden
        self.register_buffer("centre", like.new_zeros(size))
        self.register_buffer("spread", like.new_ones(size))

        if encoder is None:
            # The head takes the place of the perceptron's output layer.
            encoder = mlp(size, hidden, 1, activation="silu", dtype=like.dtype)[:-1]
            n_features = hidden[-1] if hidden else size
        else:
            n_features = _example_output("encoder", encoder, like.new_zeros(3, *shape))[0].numel()
        if decoder is None:
            decoder = mlp(self.latent, hidden[::-1], size, activation="silu", dtype=like.dtype)
        else:
            self._check_decoder(decoder, like)
        self.encoder = encoder
        self.decoder = decoder
        self.head = self._build_head(n_features, like)

        if isinstance(likelihood, Gaussian):
            self.register_buffer("fixed_noise", self._fixed_noise(likelihood, like))
        n_noise_levels = size if self._has_columns else 1
        self.raw_noise = nn.Parameter(like.new_zeros(n_noise_levels)) if likelihood == "gaussian" else None
        self.to(like.device)

    @property
    def _has_columns(self) -> bool:
        """Whether the rows are a table's, whose columns each have their own unit. An image's pixels share one."""
        return len(self.shape) < 2

    def _check_decoder(self, decoder: nn.Module, like: Tensor) -> None:
        size = math.prod(self.shape)
        found = _example_output("decoder", decoder, like.new_zeros(3, self.latent)).shape[1:]
        if found != self.shape and (len(found) > 1 or found.numel() != size):
            raise ValueError(
                f"The decoder returns rows of shape {tuple(found)}, but they must have the shape of x's, {self.shape}, "
                f"or be flat: one {'logit' if self.binary else 'mean'} for each of its {size} values."
            )

    def _build_head(self, n_features: int, like: Tensor) -> nn.Linear:
        """Return the head, initialised so that only the mean of q depends on x and the flow is the identity."""
        identity = self.flow.identity(like.new_zeros(self.latent)).flatten() if self.flow else like.new_zeros(0)
        with redirected():
            head = nn.Linear(n_features, 2 * self.latent + len(identity), dtype=like.dtype, device=like.device)
        with torch.no_grad():
            head.weight[self.latent :] = 0
            head.bias[2 * self.latent :] = identity
        return head

    def _fixed_noise(self, likelihood: Gaussian, like: Tensor) -> Tensor:
        """Return the standard deviation beta^-1/2 of each value in a flat row, [size]."""
        beta = like.new_tensor(likelihood.beta).flatten()
        columns = self.shape[-1] if self.shape else 1
        if len(beta) not in (1, columns):
            raise ValueError(f"beta has {len(beta)} values, but x has {columns} columns. Give one, or one for each.")
        return beta.rsqrt().expand(self.shape or (1,)).flatten().clone()

    @torch.no_grad()
    def standardise(self, batches: Iterable[Tensor]) -> int:
        """Set the data's mean and standard deviation in one pass (Welford's method), and return the number of rows."""
        count = 0
        mean = torch.zeros_like(self.centre, dtype=torch.float64)
        sum_of_squares = torch.zeros_like(mean)
        for batch in batches:
            rows = batch.reshape(len(batch), -1).double()
            if count == 0:
                # Starting at the first row makes a constant column's deviations exactly 0.
                mean = rows[0].clone()
            count += len(rows)
            deviations = rows - mean
            mean += deviations.sum(0) / count
            sum_of_squares += (deviations * (rows - mean)).sum(0)
        if self.binary:
            # The pseudo-counts keep the logit of the mean finite.
            self.centre.copy_((count * mean + 0.5) / (count + 1))
            return count
        if not self._has_columns:
            sum_of_squares = sum_of_squares.mean()
        self.centre.copy_(mean)
        self.spread.copy_((sum_of_squares / count).sqrt())
        return count

    def train(self, mode: bool = True) -> "Autoencoder":
        """Set the mode, but leave frozen modules in eval mode, with fixed batch statistics and no dropout."""
        super().train(mode)
        if not mode:
            return self
        for module in self.modules():
            trainable = [parameter.requires_grad for parameter in module.parameters()]
            # A layer with no parameters, such as dropout, follows the module that holds it.
            decides_for_itself = bool(trainable) or module is self.encoder or module is self.decoder
            if decides_for_itself and not any(trainable):
                module.eval()
        return self

    @property
    def _nonzero_std(self) -> Tensor:
        """The data's standard deviation, with 1 for a constant column, [size]."""
        return self.spread.where(self.spread > 0, 1.0)

    @property
    def noise(self) -> Tensor:
        """The Gaussian likelihood's standard deviation for each value in a flat row, [size]."""
        if self.raw_noise is None:
            return self.get_buffer("fixed_noise")
        # The default decoder reproduces a constant column exactly, so its noise stays at the floor.
        scale = self.spread if self.default_decoder else self._nonzero_std
        return MIN_NOISE * self._nonzero_std + scale * softplus(RAW_NOISE_GAIN * self.raw_noise)

    def posterior(self, x: Tensor) -> Tensor:
        """Return the parameters of q(z | x), [B, ...]: the Gaussian's mean and raw scale, then each flow layer's."""
        if self.default_encoder:
            x = (x.reshape(len(x), -1) - self.centre) / self._nonzero_std
        with nullcontext() if self.default_encoder else redirected(self.encoder):
            features = self.encoder(x)
        return self.head(features.reshape(len(x), -1))

    def reparameterise(self, posterior: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Turn standard normal `noise` into z ~ q(z | x). Return z [S, B, latent] and ln p(z) - ln q(z | x) [S, B]."""
        mean, raw_scale, flow_parameters = posterior.tensor_split((self.latent, 2 * self.latent), -1)
        log_scale = log_softplus(raw_scale)
        z = torch.addcmul(mean, noise, log_scale.exp())
        log_det = log_scale.sum(-1)
        if self.flow:
            by_layer = flow_parameters.reshape(len(posterior), self.flow.layers, -1).movedim(1, 0)
            z, flow_log_det = self.flow.forward(by_layer, z)
            log_det = log_det + flow_log_det
        return z, log_det + 0.5 * (noise.square() - z.square()).sum(-1)

    def decode(self, z: Tensor) -> Tensor:
        """Return the flat logits or means [..., size] of p(x | z), for z [..., latent]."""
        with nullcontext() if self.default_decoder else redirected(self.decoder):
            output = self.decoder(z.reshape(-1, self.latent))
        output = output.reshape(*z.shape[:-1], -1)
        if not self.default_decoder:
            return output
        if self.binary:
            return output + self.centre.logit()
        return torch.addcmul(self.centre, output, self.spread)

    def mean(self, z: Tensor) -> Tensor:
        """Return E[x | z], [..., *shape]."""
        output = self.decode(z)
        mean = output.sigmoid() if self.binary else output
        return mean.reshape((*z.shape[:-1], *self.shape))

    def elbo_terms(self, x: Tensor, posterior: Tensor, samples: int) -> tuple[Tensor, Tensor]:
        """Draw z ~ q(z | x), and return ln p(x | z) and ln p(z) - ln q(z | x), each [S, B]."""
        z, log_ratio = self.reparameterise(posterior, normal(x, samples, len(x), self.latent))
        output = self.decode(z)
        x = x.reshape(len(x), -1)
        if self.binary:
            log_likelihood = -binary_cross_entropy_with_logits(output, x.expand_as(output), reduction="none").sum(-1)
        else:
            std = self.noise
            log_likelihood = -0.5 * ((output - x) / std).square().sum(-1) - (std * math.sqrt(math.tau)).log().sum()
        return log_likelihood, log_ratio

    def _log_weights(self, x: Tensor, samples: int, batch_size: int) -> Iterator[Tensor]:
        """Yield the log importance weights ln p(x, z) - ln q(z | x) of `samples` draws, in chunks [S, B]."""
        posterior = self.posterior(x)
        chunk_size = BATCHES_PER_QUERY * batch_size // len(x)
        for start in range(0, samples, chunk_size):
            log_likelihood, log_ratio = self.elbo_terms(x, posterior, min(chunk_size, samples - start))
            yield log_likelihood + log_ratio

    def elbo(self, x: Tensor, samples: int, batch_size: int) -> Tensor:
        """Estimate each row's ELBO [B], as the mean log importance weight. x has at most `batch_size` rows."""
        chunk_sums = (log_weights.sum(0) for log_weights in self._log_weights(x, samples, batch_size))
        return reduce(torch.add, chunk_sums) / samples

    def log_prob(self, x: Tensor, samples: int, batch_size: int) -> Tensor:
        """Estimate each row's ln p(x) [B], as the log mean importance weight. x has at most `batch_size` rows."""
        chunk_sums = (log_weights.logsumexp(0) for log_weights in self._log_weights(x, samples, batch_size))
        return reduce(torch.logaddexp, chunk_sums) - math.log(samples)
