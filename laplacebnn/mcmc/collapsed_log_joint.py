"""The log joint of a plain network's hidden layers, with a linear output layer under Gaussian noise integrated out.

The output layer's weights are the stiffest directions of the posterior, and they absorb most of what a small change
in the hidden units does to the outputs. Without them, HMC can take far longer steps.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from laplacebnn.core.memory import batch_rows
from laplacebnn.core.random import normal_like
from laplacebnn.data.batch import Batch
from laplacebnn.data.inputs import take_rows
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.model.network_log_joint import NetworkLogJoint
from laplacebnn.networks.fastest import FastestPass
from laplacebnn.networks.passes import LayeredPass
from laplacebnn.networks.perceptron import end_layers

#: Beyond this many units under the output layer, the factorisation in each step costs more than it gains.
MOST_FEATURES = 256


class CollapsedLogJoint(LogJoint):
    """ln p(y, hidden weights), which is the evidence of a linear model on the last hidden layer (PRML 3.86)."""

    nonlinear = True

    def __init__(self, whole: NetworkLogJoint, head: nn.Linear, batch: Batch) -> None:
        self.model = whole.model
        self.problem = whole.problem
        self._x = batch.x
        self._y = batch.y.values.double()
        betas = self.model.betas
        log_likelihood = len(self._y) * (betas.expand(head.out_features) / math.tau).log().sum()
        self._passes = whole.problem.passes
        if ends := whole.problem.network.ends:
            self._x = ends[0](self._x)
            self._y = (self._y - ends[1].shift) / ends[1].scale
            betas = betas * ends[1].scale.double().square()
            self._passes = FastestPass(whole.problem.network.without_ends(), whole.start, take_rows(self._x, slice(3)))
        #: [B, 1, 1], where B is 1 if the outputs share a beta, and else their number.
        self._betas = betas.view(-1, 1, 1)
        self._outputs = head.out_features
        self._size = len(whole.start) - head.weight.numel() - head.out_features
        self.start = whole.start[: self._size]
        precision = self.model.prior_precision
        self._hidden_alpha = precision[: self._size].to(self.start)
        self._head_alpha = torch.cat([precision[self._size :][: head.in_features], precision[-1:]])
        log_priors = (self._hidden_alpha.double() / math.tau).log().sum() + self._outputs * self._head_alpha.log().sum()
        self._constant = float(log_priors + log_likelihood) / 2

    @classmethod
    def of(cls, whole: LogJoint) -> "CollapsedLogJoint | None":
        """Return the collapsed form of a log joint, or None if it has none."""
        if type(whole) is not NetworkLogJoint or not (whole.nonlinear and whole.has_gaussian_prior):
            return None
        model = whole.model
        problem = whole.problem
        batch = problem.data.full_batch
        forward = problem.passes.written_out(whole.start, problem.example_batch.x)
        if forward is None or batch is None or batch.y.options:
            return None
        ends = problem.network.ends and end_layers(problem.network.without_ends())
        head = ends[1] if ends else forward.last_layer()[0]
        if type(model.likelihood) is not Gaussian or model.weight_prior.offset(0 * whole.start).any():
            return None
        if not isinstance(head, nn.Linear) or head.in_features > MOST_FEATURES:
            return None
        is_free = [own.owners for own in problem.network.slices[-2:] if own.index is None]
        if is_free != [((head, "weight"),), ((head, "bias"),)]:
            return None
        return cls(whole, head, batch) if len(batch.y) <= batch_rows(problem.row_numel, model.device) else None

    def _regress(self, points: Tensor) -> tuple[LayeredPass, Tensor, Tensor, Tensor]:
        """Return the pass, its features [S, H + 1, n], and the output layer's Cholesky factors and mean.

        The factors are [S, B, H + 1, H + 1], one for each beta, and the mean is [S, H + 1, C].
        """
        forward = self._passes.written_out(functional.pad(points, (0, self.model.dim - self._size)), self._x)
        assert forward is not None
        features = functional.pad(forward.last_layer()[1].mT.double(), (0, 0, 0, 1), value=1.0)
        precision = torch.addcmul(self._head_alpha.diag(), (features @ features.mT)[:, None], self._betas)
        lower, _ = torch.linalg.cholesky_ex(precision)  # it fails only on a path that has diverged, and is rejected
        mean = torch.cholesky_solve(self._by_beta(features @ self._y) * self._betas, lower)
        return forward, features, lower, _joined(mean)

    def _by_beta(self, columns: Tensor) -> Tensor:
        """Split the outputs' columns [S, H + 1, C] by their beta, as [S, B, H + 1, C / B]."""
        return columns.unflatten(2, (len(self._betas), -1)).transpose(1, 2)

    def value_and_grad(self, points: Tensor, *, minibatch: bool = False) -> tuple[Tensor, Tensor]:
        forward, features, lower, mean = self._regress(points)
        residuals = self._y.T - mean.mT @ features
        # The derivative by the features is the sum over the outputs of beta (m r' - A^-1 Phi').
        scores = residuals * self._betas[:, 0]
        outputs_per_beta = self._outputs // len(self._betas)
        inverse = (torch.cholesky_inverse(lower) * self._betas).sum(1)[:, :-1]
        by_features = torch.baddbmm(mean[:, :-1] @ scores, inverse, features, alpha=-outputs_per_beta)
        gradient = forward.vjp_below_last_layer(by_features.mT.to(points)).addcmul_(
            self._hidden_alpha, points, value=-1
        )
        squares = (scores * residuals).sum((1, 2)) + mean.square().sum(2) @ self._head_alpha
        squares += (points.square() * self._hidden_alpha).sum(1, dtype=torch.float64)
        half_log_det = lower.diagonal(dim1=2, dim2=3).log().sum((1, 2))
        return self._constant - squares / 2 - outputs_per_beta * half_log_det, gradient

    def log_prob(self, points: Tensor, *, minibatch: bool = False) -> Tensor:
        return self.value_and_grad(points)[0]

    def complete(self, points: Tensor) -> Tensor:
        """Return whole weight vectors, with each output layer drawn from its Gaussian given the hidden layers."""
        _, _, lower, mean = self._regress(points)
        offsets = torch.linalg.solve_triangular(lower.mT, self._by_beta(normal_like(mean)), upper=True)
        head = (mean + _joined(offsets)).to(points)
        return torch.cat([points, head[:, :-1].mT.flatten(1), head[:, -1]], 1)


def _joined(by_beta: Tensor) -> Tensor:
    """Undo `_by_beta`."""
    return by_beta.transpose(1, 2).flatten(2)
