"""Mean-field factors whose parameters are themselves random, and the bound that makes them tractable.

The parameters are a function of a component k and of noise xi ~ N(0, I). With a learned reverse model r, the ELBO is
at least E[ln p(z) - ln q(z | k, xi) - ln q(k, xi) + ln r(k, xi | z)] (Ranganath et al. 2016).
"""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn

from laplacebnn.core.random import generator_on, normal, normal_like
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.priors.support import Range
from laplacebnn.variational.discrete import Factors
from laplacebnn.variational.family import Approximation, Draw, scale_of
from laplacebnn.variational.objectives import subtract_baseline
from laplacebnn.variational.training import with_gradient

#: The size of the reverse model's hidden layer, and the bound on the size of its log standard deviations.
HIDDEN_UNITS = 32
MAX_LOG_STD = 8


def _log_standard_normal(noise: Tensor) -> Tensor:
    return -0.5 * (noise.square() + math.log(2 * math.pi)).sum(-1)


class Reverse(nn.Module):
    """The reverse model r(k, xi | z): a softmax over k, and for each k a diagonal Gaussian over xi.

    Their parameters come from one hidden layer and a linear path. `first` and `last` are the two layers' weights.
    """

    def __init__(self, size: int, components: int, latent: int, like: Tensor) -> None:
        super().__init__()
        self.first = nn.Parameter(normal(like, size, HIDDEN_UNITS))
        self.bias = nn.Parameter(normal(like, HIDDEN_UNITS))
        self.last = nn.Parameter(like.new_zeros(HIDDEN_UNITS + size + 1, components, 2 * latent + 1))

    def forward(self, features: Tensor, component: Tensor, xi: Tensor) -> Tensor:
        """Return ln r [S] of the components [S] and xi [S, latent], given the features [S, size] of z."""
        features = features * features.shape[1] ** -0.5
        hidden = torch.addmm(self.bias, features, self.first).tanh() * (2 * HIDDEN_UNITS**-0.5)
        inputs = torch.cat([hidden, features, torch.ones_like(hidden[:, :1])], 1)
        # For each component: a logit, the mean of xi, and its log standard deviation.
        outputs = torch.tensordot(inputs, self.last, 1)
        chosen = outputs[torch.arange(len(xi), device=xi.device), component]
        mean, raw_log_std = chosen[:, 1:].chunk(2, 1)
        log_std = MAX_LOG_STD * (raw_log_std / MAX_LOG_STD).tanh()
        log_component = chosen[:, 0] - outputs[..., 0].logsumexp(1)
        return log_component + _log_standard_normal((xi - mean) / log_std.exp()) - log_std.sum(1)


class AuxiliaryApproximation(Approximation):
    """A q whose factors have `n_parameters` random parameters: the continuous means, then the discrete logits.

    Attributes
    ----------
    offsets : Parameter [components, n_parameters]
        Each component's parameters, before xi perturbs them.
    rho : Parameter [components, continuous coordinates]
        The scales of the Gaussian factors.
    logits : Parameter [components]
        The mixing weights.
    """

    def __init__(self, whitening: Whitening, ranges: list[Range], components: int, latent: int) -> None:
        super().__init__(whitening, len(ranges))
        like = whitening.loc
        self.factors = Factors(ranges)
        self.n_parameters = len(like) + self.factors.n_parameters
        self.latent = min(latent, self.n_parameters)
        # Components start in opposite pairs, so that they can fall into different modes.
        half = normal(like, (components + 1) // 2, self.n_parameters)
        spread = min(1, 4 / self.n_parameters) ** 0.5 if components > 1 else 0.0
        self.offsets = nn.Parameter(torch.cat([half, -half])[:components] * spread)
        self.rho = nn.Parameter(like.new_zeros(components, len(like)))
        self.logits = nn.Parameter(like.new_zeros(components))
        self.reverse = Reverse(self.size, components, self.latent, like)

    @abstractmethod
    def perturbation(self, component: Tensor, xi: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the mean [S, n_parameters] of what xi adds to the parameters, and its variance [S, 1] or None."""

    @torch.no_grad()
    def start_discrete_at(self, values: Tensor) -> None:
        self.offsets[:, len(self.whitening.loc) :] += self.factors.initial_parameters(values)

    def draw(self, count: int, paired: bool = False) -> Draw:
        weights = self.logits.softmax(0)
        component = weights.multinomial(count, replacement=True, generator=generator_on(weights.device))
        points, log_q, correction = self.draw_from(component, reparameterised=True)
        return Draw(points, log_q - correction)

    def draw_from(self, component: Tensor, reparameterised: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Draw a point from each of the components [S].

        Return the points z [S, P], ln q(z | k, xi) [S], and the correction ln r(k, xi | z) - ln q(k, xi) [S].
        """
        size = len(self.whitening.loc)
        xi = normal(self.whitening.loc, len(component), self.latent)
        perturbation, variance = self.perturbation(component, xi)

        # The parameters of the factors, given k and xi.
        offsets = self.offsets[component]
        scale, log_scale = scale_of(self.rho)
        shift = self.offsets[:, :size] * self.whitening.reach
        mean = torch.addcmul(shift[component], scale[component], perturbation[:, :size])
        std = scale[component]
        log_det = log_scale.sum(1)[component]
        logits = offsets[:, size:] + perturbation[:, size:]
        if variance is not None:
            # A Gaussian factor absorbs this variance exactly. For a discrete one it is drawn, and r takes it from q.
            std = std * (1 + variance).sqrt()
            log_det = log_det + size / 2 * variance[:, 0].log1p()
            logits = logits + variance.sqrt() * normal_like(logits)

        noise = self.whitening.noise(len(component))
        u = torch.addcmul(mean, std, noise)
        if not reparameterised:
            u = u.detach()
            noise = (u - mean) / std
        points = self.whitening(u)
        log_q = self.whitening.log_normal(noise) - log_det
        features = (u - shift.mean(0)) / scale.mean(0)
        if self.factors.n_coordinates:
            discrete = self.factors.sample(logits)
            log_q = log_q + self.factors.log_probs(logits, discrete).sum(1)
            points = torch.cat([points, discrete], 1)
            features = torch.cat([features, 2 * self.factors.features(discrete)], 1)

        log_prior = _log_standard_normal(xi) + self.logits.log_softmax(0)[component]
        return points, log_q, self.reverse(features / 2, component, xi) - log_prior


def auxiliary_bound(
    q: Approximation, log_joint: LogJoint, count: int, inverse_temperature: float = 1.0, reparameterised: bool = True
) -> Tensor:
    """Estimate the auxiliary bound on the ELBO, with the pathwise gradient or else the score function's.

    The components share the draws equally and are summed by weight, so that the weights have gradients.
    """
    assert isinstance(q, AuxiliaryApproximation)
    components = len(q.logits)
    min_draws = 1 if reparameterised else 2
    draws = max(min_draws, count // components)
    component = torch.arange(components, device=q.logits.device).repeat(draws)
    points, log_q, correction = q.draw_from(component, reparameterised)
    if reparameterised:
        log_p, gradient = log_joint.value_and_grad(points, minibatch=True)
        surrogate = inverse_temperature * with_gradient(log_p, (points * gradient).sum(1)) - log_q + correction
    else:
        log_p = log_joint.log_prob(points, minibatch=True)
        surrogate = inverse_temperature * log_p - log_q.detach() + correction
        surrogate = surrogate + (log_q - log_q.detach()) * subtract_baseline(surrogate.view(draws, -1)).flatten()
    weights = q.logits.softmax(0)
    if inverse_temperature != 1:
        # While the density fades in, a component that is slow to find its mode must not lose all its weight.
        weights = weights.detach()

    def expectation(values: Tensor) -> Tensor:
        return (values.view(draws, -1).mean(0) * weights).sum()

    return with_gradient(expectation(log_p - log_q + correction), expectation(surrogate))
