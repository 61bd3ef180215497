"""The log joint of a `Model` whose likelihood's own parameters h are sampled together with its weights."""

from functools import partial

import torch
from torch import Tensor

from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.general.drawn import DrawnTerms
from laplacebnn.model.log_joint import chains_within
from laplacebnn.model.model import Model
from laplacebnn.model.network_log_joint import MAX_STACKED_POINTS, NetworkLogJoint
from laplacebnn.model.problem import Problem

#: The step of the central differences in h. A tail that scipy computes has no gradient in h by autograd.
STEP = 1e-4


class LikelihoodLogJoint(NetworkLogJoint):
    """ln p(y | w, h) + ln p(w) + ln p(h), over points that end in the k coordinates of h.

    Attributes
    ----------
    held : NetworkLogJoint
        The log joint of the weights alone, at the model's own h.
    """

    def __init__(self, model: Model, problem: Problem, batch_size: int | None = None) -> None:
        assert model.likelihood_prior is not None
        super().__init__(model, problem, batch_size)
        self.held = NetworkLogJoint(model.changed(likelihood_prior=None), problem, batch_size)
        self.has_gaussian_prior = False
        self.coordinates = model.sampled_coordinates
        self.start = torch.cat([self.start, self.coordinates.start.to(self.start)])
        self._log_prior = partial(model.likelihood_prior.value_and_grad, are_locations=self.coordinates.are_locations)
        self._drawn = DrawnTerms(self.coordinates, problem.example_output, problem.example_batch.y)
        units = STEP * torch.ones_like(self.coordinates.start).diag()
        self._steps = torch.cat([0 * units[:1], units, -units])[:, None]
        self.activation_numel *= len(self._steps)
        self.cheap_points = self.cheap_points // len(self._steps) if self._drawn.broadcasts else 2
        self.free_chains = chains_within(self.free_chains / len(self._steps) if self._drawn.broadcasts else 1)

    def _split(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points of the weights, and those of h in float64."""
        return points[:, : self._prior.size].to(self.start), points[:, self._prior.size :].detach().double()

    @torch.no_grad()
    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        def term(weights: Tensor, batch: Batch, h: Tensor) -> list[Tensor]:
            return [self._drawn.log_prob(self._network(weights, batch.x), batch.y, h).sum(1)]

        own, h = self._split(points)
        prior = self._prior.at(own)
        chunks = zip(prior.weights.split(MAX_STACKED_POINTS), h.split(MAX_STACKED_POINTS))
        sums = [self._sum_over_rows(partial(term, h=h), weights, minibatch)[0] for weights, h in chunks]
        return torch.cat(sums) + prior.log_prob() + self._log_prior(h)[0]

    def value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        own, h = self._split(points)
        prior = self._prior.at(own)
        stencil = (h + self._steps).flatten(0, 1)

        def term(weights: Tensor, batch: Batch) -> list[Tensor]:
            output, vjp = self._network.linearise(weights, batch.x)
            self.problem.check_output(self.model.likelihood, output[0], batch)
            copies = output.detach().expand(len(self._steps), *output.shape).flatten(0, 1)
            log_probs = self._drawn.log_prob(copies, batch.y, stencil)
            return [vjp(self._drawn.score(output, batch.y, h)), log_probs.sum(1).view(len(self._steps), -1)]

        gradient, values = self._sum_over_rows(term, prior.weights, minibatch, copies=len(self._steps))
        ahead, behind = values[1:].chunk(2)
        log_prior, by_prior = self._log_prior(h)
        by_h = (ahead - behind).T / (2 * STEP) + by_prior
        gradient = prior.pull_back(gradient)
        return values[0] + prior.log_prob() + log_prior, torch.cat([gradient, by_h.to(gradient)], 1)

    def grad(self, points: Tensor) -> Tensor:
        return self.value_and_grad(points)[1]

    def monitored(self, points: Tensor) -> Tensor:
        own, h = self._split(points)
        return torch.cat([super().monitored(own), h.to(own)], 1)

    def _log_probs(self, points: Tensor, output: Tensor, batch: Batch) -> Tensor:
        return self._drawn.log_prob(output, batch.y, self._split(points)[1])
