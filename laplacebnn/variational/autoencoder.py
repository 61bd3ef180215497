"""The networks of a VAE and all of its fitted state, in one module."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from laplacebnn.likelihoods.bernoulli import Bernoulli
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.model.mlp import mlp
from laplacebnn.variational.family import log_softplus
from laplacebnn.variational.flows import FlowFamily

#: The least learned noise, in standard deviations of the data. With none, a constant column has no optimum.
LEAST_NOISE = 1e-3
EXAMPLE_ROWS = 3


def _probe(name: str, module: nn.Module, given: Tensor) -> Tensor:
    try:
        with torch.no_grad():
            output: Any = module.eval()(given)
    except (RuntimeError, IndexError, ValueError) as error:
        shape = ", ".join(["rows", *map(str, given.shape[1:])])
        raise ValueError(f"The {name} must take a {given.dtype} tensor [{shape}], but it failed: {error}") from error
    if not isinstance(output, Tensor) or output.shape[:1] != (len(given),) or not output.numel():
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        wanted = "features [rows, ...]; the VAE adds the mean and scale" if name == "encoder" else "rows shaped like x"
        raise ValueError(f"The {name} returned {found} for {len(given)} rows. It must return one tensor of {wanted}.")
    return output


class Autoencoder(nn.Module):
    """q(z | x) and p(x | z), under the prior N(0, I). It takes `encoder` and `decoder` for its own.

    A default network works on standardised rows, and the user's on rows as they are.
    """

    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        latent: int,
        encoder: nn.Module | None,
        decoder: nn.Module | None,
        likelihood: str | Bernoulli | Gaussian,
        flow: FlowFamily | None,
        hidden: tuple[int, ...],
        like: Tensor,
    ) -> None:
        super().__init__()
        self.shape, self.latent, self.flow, size = shape, latent, flow, math.prod(shape)
        self.binary = likelihood == "bernoulli" or isinstance(likelihood, Bernoulli)
        self.default_encoder, self.default_decoder = encoder is None, decoder is None
        self.register_buffer("centre", like.new_zeros(size))
        self.register_buffer("spread", like.new_ones(size))
        if encoder is None:
            encoder, features = mlp(size, hidden, 1, activation="silu", dtype=like.dtype)[:-1], (size, *hidden)[-1]
        else:
            features = _probe("encoder", encoder, like.new_zeros(EXAMPLE_ROWS, *shape))[0].numel()
        if decoder is None:
            decoder = mlp(latent, hidden[::-1], size, activation="silu", dtype=like.dtype)
        else:
            found = _probe("decoder", decoder, like.new_zeros(EXAMPLE_ROWS, latent)).shape[1:]
            if found != shape and (len(found) > 1 or found.numel() != size):
                raise ValueError(
                    f"The decoder returns rows of shape {tuple(found)}, but they must have the shape of x's, {shape}, "
                    f"or be flat: one {'logit' if self.binary else 'mean'} for each of its {size} values."
                )
        self.encoder, self.decoder = encoder, decoder
        identity = flow.identity(like.new_zeros(latent)).flatten() if flow else like.new_zeros(0)
        self.head = nn.Linear(features, 2 * latent + len(identity), dtype=like.dtype, device=like.device)
        with torch.no_grad():
            self.head.weight[latent:] = 0
            self.head.bias[2 * latent :] = identity
        if isinstance(likelihood, Gaussian):
            self.register_buffer("fixed_noise", self._fixed_noise(likelihood, like))
        # A table's columns have units of their own, and an image's pixels share theirs.
        learned = like.new_zeros(size if len(shape) < 2 else 1)
        self.raw_noise = nn.Parameter(learned) if likelihood == "gaussian" else None
        self.to(like.device)

    def _fixed_noise(self, likelihood: Gaussian, like: Tensor) -> Tensor:
        beta, columns = like.new_tensor(likelihood.beta).flatten(), (1, *self.shape)[-1]
        if len(beta) not in (1, columns):
            raise ValueError(f"beta has {len(beta)} values, but x has {columns} columns. Give one, or one for each.")
        return beta.rsqrt().expand(self.shape or (1,)).flatten().clone()

    @torch.no_grad()
    def standardise(self, batches: Iterable[Tensor]) -> int:
        """Take the centre and spread from one pass over the rows, and count them."""
        count, mean, squares = 0, *self.centre.new_zeros(2, len(self.centre), dtype=torch.float64)
        for batch in batches:
            rows = batch.reshape(len(batch), -1).double()
            # From the first row, a constant column's offsets are exactly 0.
            mean = mean if count else rows[0].clone()
            count, offsets = count + len(rows), rows - mean
            mean += offsets.sum(0) / count
            squares += (offsets * (rows - mean)).sum(0)
        if self.binary:
            self.centre.copy_((count * mean + 0.5) / (count + 1))
            return count
        spread = ((squares if len(self.shape) < 2 else squares.mean()) / count).sqrt()
        self.centre.copy_(mean)
        self.spread.copy_(spread)
        return count

    def train(self, mode: bool = True) -> "Autoencoder":
        """A frozen part keeps its batch statistics, and has no dropout."""
        super().train(mode)
        for part in self.modules() if mode else ():
            learned = [parameter.requires_grad for parameter in part.parameters()]
            if not any(learned) and (learned or part is self.encoder or part is self.decoder):
                part.eval()
        return self

    @property
    def _unit(self) -> Tensor:
        return self.spread.where(self.spread > 0, 1.0)

    @property
    def noise(self) -> Tensor:
        """The Gaussian likelihood's standard deviation for each value of a flat row."""
        if self.raw_noise is None:
            return self.get_buffer("fixed_noise")
        # The default decoder gets a constant column exactly, so there the noise starts at its least.
        reach = self.spread if self.default_decoder else self._unit
        # Adam moves a parameter by about its rate, which is too slow for a scale that spans decades.
        return LEAST_NOISE * self._unit + reach * softplus(4 * self.raw_noise)

    def posterior(self, x: Tensor) -> Tensor:
        """The base's mean and raw scale, then every layer's parameters: [B, ...]."""
        features = self.encoder((x.reshape(len(x), -1) - self.centre) / self._unit if self.default_encoder else x)
        return self.head(features.reshape(len(x), -1))

    def draw(self, posterior: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """z [S, B, D] from standard normal noise, and ln p(z) - ln q(z | x) there [S, B]."""
        mean, rho, raw = posterior.tensor_split((self.latent, 2 * self.latent), -1)
        log_scale = log_softplus(rho)
        z, log_det = torch.addcmul(mean, noise, log_scale.exp()), log_scale.sum(-1)
        if self.flow:
            z, more = self.flow.forward(raw.reshape(len(raw), self.flow.layers, -1).movedim(1, 0), z)
            log_det = log_det + more
        return z, log_det + 0.5 * (noise.square() - z.square()).sum(-1)

    def decode(self, z: Tensor) -> Tensor:
        """Flat logits or means [..., size], from z [..., D]."""
        output = self.decoder(z.reshape(-1, self.latent)).reshape(*z.shape[:-1], -1)
        if not self.default_decoder:
            return output
        return output + self.centre.logit() if self.binary else torch.addcmul(self.centre, output, self.spread)

    def mean(self, z: Tensor) -> Tensor:
        """E[x | z], [..., *shape]."""
        output = self.decode(z)
        return (output.sigmoid() if self.binary else output).reshape((*z.shape[:-1], *self.shape))

    def terms(self, x: Tensor, posterior: Tensor, draws: int) -> tuple[Tensor, Tensor]:
        """ln p(x | z) and ln p(z) - ln q(z | x) at fresh draws, each [S, B]. Their sum is a log importance weight."""
        z, ratio = self.draw(posterior, x.new_empty(draws, len(x), self.latent).normal_())
        output, x = self.decode(z), x.reshape(len(x), -1)
        if self.binary:
            return -binary_cross_entropy_with_logits(output, x.expand_as(output), reduction="none").sum(-1), ratio
        noise = self.noise
        return -0.5 * ((output - x) / noise).square().sum(-1) - (noise * math.sqrt(math.tau)).log().sum(), ratio
