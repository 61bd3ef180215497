"""Several fitted members as one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.random import integers, seeded, uniform
from laplacebnn.data.batch import Batch
from laplacebnn.data.inputs import Inputs
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.prediction.linearised import predict_by_route
from laplacebnn.prediction.measurements import Measurements
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.route import Route
from laplacebnn.prediction.stacked import StackedPredictive


class Mixture:
    """The distribution p = sum_m weights[m] p_m over M members, with each method of `Linearised` but `joint`.

    Parameters
    ----------
    members : sequence
        Each is a `Linearised`, a `Mixture`, or another object that has the methods to be called.
    weights : sequence of float, optional
        They add up to 1. Without them the members are equally likely `Linearised` networks of one shape, likelihood
        and calibration, which share their batches. Only such a mixture has `outputs` and `held_out`.
    """

    def __init__(self, members: Sequence[Any], weights: Sequence[float] | None = None) -> None:
        self.members = members
        self.is_equal = weights is None
        self.weights = weights or [1 / len(members)] * len(members)

    def route(self, x: Inputs) -> Route:
        """Return the route that every member takes for batches like `x`."""
        return self.members[0].route(x)

    def outputs(self, x: Inputs, route: Route) -> OutputMixture:
        """Return the distribution of one batch of n rows: a Gaussian for each member, with means [M, n, ...]."""
        return self._joined([member.outputs(x, route) for member in self.members])

    def held_out(self, batch: Batch, route: Route, all_copies: bool = False) -> OutputMixture:
        """Return `outputs` for training rows, of which every member leaves each out as in `Linearised.held_out`."""
        return self._joined([member.held_out(batch, route, all_copies) for member in self.members])

    def _joined(self, parts: list[OutputMixture]) -> OutputMixture:
        assert self.is_equal, "An OutputMixture's components have equal weights."
        return OutputMixture.of_members(parts)

    def predictive(self, x: Any, progress: bool) -> Predictive:
        """Return the distribution of the targets at the N rows of `x`."""
        if len(self.members) == 1:
            return self.members[0].predictive(x, progress)
        if self.is_equal:
            return predict_by_route(self.members[0].quadratic, x, self.outputs, progress)
        return StackedPredictive([member.predictive(x, progress) for member in self.members], self.weights)

    def sample_outputs(self, x: Any, n: int, seed: int | None = None) -> Tensor:
        """Draw n whole functions at the rows of `x`, [n, N, ...]. Each is a function of one member."""
        with seeded(seed, CPU):
            return self.draws(n, lambda member, count: member.sample_outputs(x, count, int(integers(2**31, 1))))

    def draws(self, n: int, draw: Callable[[Any, int], Tensor]) -> Tensor:
        """Return n draws [n, ...] of members chosen by weight, where `draw(member, count)` gives [count, ...]."""
        if self.is_equal:
            chosen = integers(len(self.members), n)
        else:
            edges = torch.tensor(self.weights[:-1], dtype=torch.float64, device=CPU).cumsum(0)
            chosen = torch.bucketize(uniform(edges, n), edges)
        by_member = [draw(member, count) for member, count in zip(self.members, chosen.bincount().tolist()) if count]
        return torch.cat(by_member)[chosen.argsort(stable=True).argsort()]

    def measurements(self, x: Any) -> list[tuple[float, Measurements]]:
        """Return what measuring each row of `x` would tell each linear model among the members, with its weight."""
        weighted = zip(self.weights, self.members)
        return [(weight * share, own) for weight, member in weighted for share, own in member.measurements(x)]
