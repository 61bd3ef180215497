"""Draws of a model's weights, each with its own draw of the likelihood's parameters, and predictions from them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.random import seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.data.inputs import Inputs
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.model.model import Model
from laplacebnn.networks.batched import BatchedNetwork
from laplacebnn.prediction.input_batches import InputBatches
from laplacebnn.prediction.predictive import Predictive, predict_in_batches
from laplacebnn.prediction.stacked import by_likelihood

#: The draws are halved this many times, by each of the likelihood's coordinates in turn.
HALVINGS = 4


class Draws(NamedTuple):
    """Weights [S, P], and float64 points [S, k] of the `coordinates` of those parameters that are not held."""

    weights: Tensor
    points: Tensor
    coordinates: LikelihoodCoordinates


class _Groups:
    """Groups of draws with like parameters h, so that each group needs only one likelihood.

    Attributes
    ----------
    order : Tensor [S]
        The draws, group by group.
    slices : list of slice
    nodes : Tensor [groups, k]
        The h of each group. Together they have the draws' means and variances.
    """

    def __init__(self, points: Tensor) -> None:
        groups = [torch.arange(len(points), device=points.device)]
        for halving in range(HALVINGS):
            column = points[:, halving % points.shape[1]]
            groups = [half for group in groups for half in group[column[group].argsort()].chunk(2)]
        self.order = torch.cat(groups)
        sizes = self.order.new_tensor(list(map(len, groups)))
        self.slices = [slice(end - size, end) for end, size in zip(sizes.cumsum(0).tolist(), sizes.tolist())]
        self.shares = (sizes / len(points)).tolist()
        offsets = points - points.mean(0)
        means = torch.stack([offsets[group].mean(0) for group in groups])
        spread = means.repeat_interleave(sizes, 0).norm(dim=0)
        means = means * (offsets.norm(dim=0) / spread).nan_to_num(0, 0).clamp(max=2)
        self.nodes = points.mean(0) + means
        self._moves = means.repeat_interleave(sizes, 0) - offsets[self.order]
        self._regression = torch.linalg.pinv(offsets[self.order])

    def at_nodes(self, outputs: Tensor) -> Tensor:
        """Move outputs [S, ...] with their h to its node, by regression. An output may all but cancel a cut."""
        moves = self._moves @ (self._regression @ (outputs - outputs.mean(0)).flatten(1).double())
        return outputs + moves.view(outputs.shape).to(outputs)


def sampled_predictive(
    model: Model,
    draw: Callable[[int, int], Draws],
    x: Any,
    samples: int,
    seed: int,
    progress: bool,
    check: Callable[..., None] | None = None,
) -> Predictive:
    """Return the mixture over the draws from `draw(samples, seed)`, whose weights run through the network.

    `check(model, network, weights, inputs)` is called on the first batch, and may warn about the weights.
    """
    check_count("samples", samples)
    calibration = Calibration(dof=model.noise_dof)
    grad_enabled = torch.is_grad_enabled()
    with differentiable(), seeded(seed, model.device):
        inputs = InputBatches(model, x, grad_enabled)
        needs_graph = inputs.needs_graph
        weights, points, coordinates = draw(samples, seed)
        groups = _Groups(points) if coordinates.names else None
        weights = weights[groups.order] if groups else weights
        network = BatchedNetwork(model.function, weights[0], inputs.example_inputs, inputs.row_numel)

        def predict(batch: Inputs) -> OutputMixture:
            nonlocal check
            if check is not None:
                check(model, network, weights, batch)
                check = None
            with torch.set_grad_enabled(needs_graph):
                outputs = network(weights, batch)
                return mixture_of(model.likelihood, groups.at_nodes(outputs) if groups else outputs, None, calibration)

        row_numel = inputs.row_numel + samples * inputs.example_output[0].numel()
        predictive = predict_in_batches(model.likelihood, inputs, predict, row_numel, progress)
    if groups is None:
        return predictive
    return by_likelihood(predictive, groups.slices, list(map(coordinates.at, groups.nodes)), groups.shares)
