"""Mean-field factors whose parameters are themselves random, and the bound that makes that tractable.

The parameters are a function of a component k and of noise xi ~ N(0, I). With a learned r, the ELBO is at least
E[ln p(z) - ln q(z | k, xi) - ln q(k, xi) + ln r(k, xi | z)] (Ranganath et al. 2016).
"""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn

from laplacebnn.model.log_joint import LogJoint
from laplacebnn.model.support import Range
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational.discrete import Factors
from laplacebnn.variational.family import Approximation, Draw, scale_of
from laplacebnn.variational.objectives import centred
from laplacebnn.variational.training import with_gradient

HIDDEN = 32


def _log_normal(noise: Tensor) -> Tensor:
    return -0.5 * (noise.square() + math.log(2 * math.pi)).sum(-1)


class Reverse(nn.Module):
    """r(k, xi | z): a softmax, and for each k a diagonal Gaussian, from one hidden layer and a linear path."""

    def __init__(self, size: int, components: int, latent: int, like: Tensor) -> None:
        super().__init__()
        self.first = nn.Parameter(like.new_empty(size, HIDDEN).normal_())
        self.bias = nn.Parameter(like.new_empty(HIDDEN).normal_())
        self.last = nn.Parameter(like.new_zeros(HIDDEN + size + 1, components, 2 * latent + 1))

    def forward(self, features: Tensor, component: Tensor, xi: Tensor) -> Tensor:
        features = features * features.shape[1] ** -0.5
        hidden = torch.addmm(self.bias, features, self.first).tanh() * (2 * HIDDEN**-0.5)
        outputs = torch.tensordot(torch.cat([hidden, features, torch.ones_like(hidden[:, :1])], 1), self.last, 1)
        chosen = outputs[torch.arange(len(xi), device=xi.device), component]
        mean, raw = chosen[:, 1:].chunk(2, 1)
        log_scale = 8 * (raw / 8).tanh()
        choice = chosen[:, 0] - outputs[..., 0].logsumexp(1)
        return choice + _log_normal((xi - mean) / log_scale.exp()) - log_scale.sum(1)


class AuxiliaryApproximation(Approximation):
    """The factors' parameters [width] are the continuous coordinates' means, then the discrete ones' logits."""

    def __init__(self, frame: Whitening, ranges: list[Range], components: int, latent: int) -> None:
        super().__init__()
        like, self.frame, self.factors = frame.centre, frame, Factors(ranges)
        self.width = len(like) + self.factors.size
        self.latent = min(latent, self.width)
        # Components start in opposite pairs, so that they can fall into different modes.
        apart = like.new_empty((components + 1) // 2, self.width).normal_() * (components > 1)
        self.offsets = nn.Parameter(torch.cat([apart, -apart])[:components] * min(1, 4 / self.width) ** 0.5)
        self.rho = nn.Parameter(like.new_zeros(components, len(like)))
        self.logits = nn.Parameter(like.new_zeros(components))
        self.reverse = Reverse(len(like) + len(ranges), components, self.latent, like)

    @abstractmethod
    def spread(self, component: Tensor, xi: Tensor) -> tuple[Tensor, Tensor | None]:
        """What xi adds to the factors' parameters [S, width], and the variance [S, 1] that is still left in them."""

    @torch.no_grad()
    def start_at(self, values: Tensor) -> None:
        self.offsets[:, len(self.frame.centre) :] += self.factors.start(values)

    def _given(self, component: Tensor, path: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Points, ln q(z | k, xi), and ln r(k, xi | z) - ln q(k, xi)."""
        frame, size = self.frame, len(self.frame.centre)
        xi = frame.centre.new_empty(len(component), self.latent).normal_()
        (moved, variance), offsets = self.spread(component, xi), self.offsets[component]
        (scale, log_scale), shift = scale_of(self.rho), self.offsets[:, :size] * frame.reach
        mean, width = torch.addcmul(shift[component], scale[component], moved[:, :size]), scale[component]
        log_width, logits = log_scale.sum(1)[component], offsets[:, size:] + moved[:, size:]
        if variance is not None:
            # What is left integrates out of a Gaussian factor. For a discrete one, r takes it from q.
            width, log_width = width * (1 + variance).sqrt(), log_width + size / 2 * variance[:, 0].log1p()
            logits = logits + variance.sqrt() * torch.randn_like(logits)
        noise = frame.noise(len(component))
        u = torch.addcmul(mean, width, noise)
        if not path:
            u = u.detach()
            noise = (u - mean) / width
        points, log_q, features = frame(u), frame.log_normal(noise) - log_width, (u - shift.mean(0)) / scale.mean(0)
        if self.factors.count:
            whole = self.factors.sample(logits)
            log_q = log_q + self.factors.log_probs(logits, whole).sum(1)
            points, features = torch.cat([points, whole], 1), torch.cat([features, 2 * self.factors.levels(whole)], 1)
        prior = _log_normal(xi) + self.logits.log_softmax(0)[component]
        return points, log_q, self.reverse(features / 2, component, xi) - prior

    def draw(self, count: int, paired: bool = False) -> Draw:
        points, log_q, correction = self._given(self.logits.softmax(0).multinomial(count, replacement=True), path=True)
        return Draw(points, log_q - correction)


def auxiliary_bound(q: Approximation, target: LogJoint, count: int, heat: float = 1.0, path: bool = True) -> Tensor:
    """The components share the draws equally and are summed by weight, so that the weights have gradients."""
    assert isinstance(q, AuxiliaryApproximation)
    components = len(q.logits)
    each = max(1 if path else 2, count // components)
    points, log_q, correction = q._given(torch.arange(components, device=q.logits.device).repeat(each), path)
    if path:
        value, gradient = target.slope(points, minibatch=True)
        surrogate = heat * with_gradient(value, (points * gradient).sum(1)) - log_q + correction
    else:
        value = target.log_prob(points, minibatch=True)
        surrogate = heat * value - log_q.detach() + correction
        surrogate = surrogate + (log_q - log_q.detach()) * centred(surrogate.view(each, -1)).flatten()
    # While the density fades in, a component that is slow to find its mode must not lose all its weight.
    weights = q.logits.softmax(0) if heat == 1 else q.logits.softmax(0).detach()
    bound, surrogate = (
        (term.view(each, -1).mean(0) * weights).sum() for term in (value - log_q + correction, surrogate)
    )
    return with_gradient(bound, surrogate)
