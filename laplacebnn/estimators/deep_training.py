"""Training the deep members together. Member k leaves out fold k, which says when to stop."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.random import permutation, uniform
from laplacebnn.core.runtime import progress_bar
from laplacebnn.core.torch_compat import FusedAdam
from laplacebnn.data.targets import Targets
from laplacebnn.estimators.deep_network import MEMBERS, DeepNetworks
from laplacebnn.estimators.rows import Rows
from laplacebnn.estimators.scales import Scale

RATE = 0.01
DECAY = 0.1
#: The fewest and the most steps.
STEPS = (600, 4000)
#: The training stops after this many scores of the folds with no gain.
PATIENCE = 10
#: The score is the best over these factors on the uncertainty, since the calibration will choose one.
WIDENINGS = (1.0, 1.3, 1.7, 2.2)


class Folds(NamedTuple):
    """The fold [n] that each row is scored in, and the weight [K, n] with which each member trains on it."""

    of_row: Tensor
    training_weight: Tensor

    @classmethod
    def of(cls, rows: Rows) -> "Folds":
        """Deal out the rows. Their copies stay together, unless they are replicates, which go to the next folds."""
        weight = rows.y.row_weights
        index = permutation(len(weight), weight.device) % MEMBERS
        folds = weight.ceil().clamp(max=MEMBERS) if rows.has_replicates else torch.ones_like(weight)
        is_held_out = (torch.arange(MEMBERS)[:, None] - index) % MEMBERS < folds
        return cls(index, weight * (1 - is_held_out / folds))


def full_steps(rows: int) -> int:
    return int(min(max(0.8 * rows, STEPS[0]), STEPS[1]))


def train(rows: Rows, scale: Scale, folds: Folds, steps: int, progress: bool) -> DeepNetworks:
    """Return the running average of the weights at which the folds scored best. It is trained by AdamW."""
    networks = DeepNetworks.new(rows.x, scale.first_outputs(rows.y), scale.output_signs(rows.y))
    average = networks.to(torch.float32)
    best = average.to(torch.float32)
    z = networks.scaled(rows.x)
    y = _once_each(rows.y.cast(torch.float32))
    checked, checked_weight = _checked_rows(folds, rows.y.row_weights)

    parameters = [tensor.requires_grad_() for tensor in networks.parameters.values()]
    decayed = [tensor.detach() for name, tensor in networks.parameters.items() if name.startswith(("weight", "mixing"))]
    optimizer = FusedAdam(parameters, beta2=0.95)
    batches = _batches(folds.training_weight, min(len(z), 256 if len(z) > 5000 else 128))
    interval = max(steps // 40, 15)  # the steps between two scores of the folds
    least_loss = math.inf
    best_step = 0
    for step in progress_bar("Deep networks", progress, range(1, steps + 1), total=steps, unit=" steps"):
        batch = next(batches)
        loss = scale.loss(networks(z[batch]).flatten(0, 1), y[batch.flatten()]).mean()
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, parameters)]
        rate = RATE * min(1, step / 20) * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.step(gradients, rate)
        with torch.no_grad():
            for tensor in decayed:
                tensor.mul_(1 - rate * DECAY)
            for averaged, tensor in zip(average.parameters.values(), parameters):
                averaged.lerp_(tensor, max(5 / (step + 4), 1 / interval))
        if step % interval == 0:
            output = average(z[checked]).flatten(0, 1)
            losses = [scale.loss(scale.less_sure(output, factor), y[checked.flatten()]) for factor in WIDENINGS]
            if (held_out_loss := float((torch.stack(losses).double() @ checked_weight).min())) < least_loss:
                least_loss = held_out_loss
                best_step = step
                best = average.to(torch.float32)
            elif step - best_step >= PATIENCE * interval:
                break
    return best


def _once_each(y: Targets) -> Targets:
    """Return the targets with their rows' weights divided out, since a row is drawn in proportion to its weight."""
    if y.weight is None:
        return y
    return y.with_weight(y.weight / y.row_weights.view(-1, *[1] * (y.weight.ndim - 1)))


def _checked_rows(folds: Folds, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return equally many rows [K, m] of each fold, at most 1,000, and their weights [K m]."""
    count = min(len(weight) // MEMBERS, 1000)
    shuffled = permutation(len(weight), weight.device)
    rows = torch.stack([shuffled[folds.of_row[shuffled] == fold][:count] for fold in range(MEMBERS)])
    return rows, (weight[rows] / weight.mean()).flatten()


def _batches(weights: Tensor, size: int) -> Iterator[Tensor]:
    """Yield batches [K, size] for ever. An epoch has each row in proportion to its weight, by systematic sampling."""
    cumulative = weights.cumsum(1) / weights.sum(1, keepdim=True)
    length = size * math.ceil(weights.shape[1] / size)
    while True:
        positions = torch.stack([permutation(length, weights.device) for _ in weights])
        epoch = torch.searchsorted(cumulative, (positions + uniform(cumulative, MEMBERS, 1)) / length, right=True)
        yield from epoch.clamp(max=weights.shape[1] - 1).split(size, 1)
