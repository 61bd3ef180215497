"""Training the deep members together. Member k leaves out fold k, which says how hard to decay and when to stop."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from laplacebnn.core.random import permutation, uniform
from laplacebnn.core.runtime import progress_bar
from laplacebnn.core.torch_compat import FusedAdam
from laplacebnn.data.targets import Targets
from laplacebnn.estimators.deep_network import BATCH, MEMBERS, DeepNetworks
from laplacebnn.estimators.deep_passes import Weights
from laplacebnn.estimators.encoder import LongColumn
from laplacebnn.estimators.forms import Form, Head
from laplacebnn.estimators.level_effects import EffectsFit, LevelEffects
from laplacebnn.estimators.rows import Rows

RATE = 0.016
#: The weight decay where nothing is explained, which falls beyond `DECAY_ROWS`, and the embeddings' further decay.
DECAY = 1.25
SMOOTHING = 0.3
DECAY_ROWS = 4000
#: The budget of steps is one for each row, within these limits.
STEPS = (2500, 10_000)
#: The training has stalled once half as many steps again, and at least `PATIENCE`, gain under `GAIN` nats a row.
PATIENCE = 150
GAIN = 0.004
#: The rate then falls to 0 over this share of the steps so far, unless the folds are `OVERFITTED` by so many nats.
COOLING = 0.3
OVERFITTED = 0.03
#: It ends if it trails a rival by this many nats after half of the least budget.
HOPELESS = 2.0
#: The score is the best over these factors on the uncertainty, since the calibration will choose one.
WIDENINGS = (1.0, 1.3, 1.7, 2.3, 3.2)
#: The most rows of each fold that are scored.
CHECKED_ROWS = 1000


class Folds(NamedTuple):
    """The member [n] that each row is scored by, and the weight [K, n] with which each member trains on it."""

    of_row: Tensor
    training_weight: Tensor

    @classmethod
    def of(cls, rows: Rows) -> "Folds":
        """Deal out the groups, or else the rows. Copies stay together, but replicates go to the next folds."""
        weight = rows.y.row_weights
        members = torch.arange(MEMBERS)[:, None]
        if rows.groups is not None:
            count = min(rows.group_count, MEMBERS)
            index = permutation(rows.group_count, weight.device)[rows.groups] % count
            return cls(index, weight * (members % count != index))
        index = permutation(len(weight), weight.device) % MEMBERS
        folds = weight.ceil().clamp(max=MEMBERS) if rows.has_replicates else torch.ones_like(weight)
        return cls(index, weight * (1 - ((members - index) % MEMBERS < folds) / folds))


class Trained(NamedTuple):
    """The networks at which one form scored best, with only its outputs."""

    form: Form
    networks: DeepNetworks
    effects: Sequence[LevelEffects]


def full_steps(rows: int) -> int:
    return min(max(rows, STEPS[0]), STEPS[1])


def new_group_steps() -> int:
    """Return the budget of a second set of networks, for new groups. They gain less from fine detail."""
    return STEPS[0] // 2


def weight_decay(unexplained: float, rows: int) -> float:
    """Return the decay, which like alpha / (N beta) grows with the share of noise and falls with the rows."""
    return DECAY * unexplained * min(1.0, DECAY_ROWS / rows)


class Trainer:
    """Trains one set of networks for all the `heads` at once, by AdamW, and scores a running average of the weights.

    They take the features that are `used` [D], and each of the `long_columns` gets `LevelEffects`. There are at most
    `budget` steps.
    """

    def __init__(
        self, rows: Rows, heads: Sequence[Head], used: Tensor, long_columns: Sequence[LongColumn], budget: int
    ) -> None:
        self.rows = rows
        self.folds = Folds.of(rows)
        self.checked, self.checked_weight = _checked_rows(self.folds, rows.y.row_weights)
        #: The held-out loss of another kind of member.
        self.rival = math.inf
        self.best: dict[int, Trained] = {}
        self._heads = heads
        self._sizes = [len(head.start) for head in heads]
        self._budget = budget
        start, signs = torch.cat([head.start for head in heads]), torch.cat([head.signs for head in heads])
        self._weights = Weights.new(DeepNetworks.for_features(rows.x, used.nonzero()[:, 0]), start, signs)
        self._average = self._weights.copy()
        self._gradient = self._weights.copy()
        self._optimizer = FusedAdam([self._weights.flat], beta2=0.95)
        self._inputs = self._weights.inputs(rows.x)
        self._y = _once_each(rows.y.cast(torch.float32))
        outputs = self._y.shape[1] if heads[0].form.has_noise else self._sizes[0]
        weight = self.folds.training_weight
        self._effects = [EffectsFit(own.column, own.levels, rows.cells, weight, outputs) for own in long_columns]
        self._batches = _batches(weight, min(len(rows.x), 256 if len(rows.x) > 5000 else 128))
        self._unexplained = 1.0
        self._least = [math.inf] * len(heads)
        self._steps = self._train()

    @torch.no_grad()
    def run(self, progress: bool, steps: int | None = None) -> "Trainer":
        """Take so many further steps, or all that remain."""
        for _ in progress_bar("Deep networks", progress, islice(self._steps, steps), unit=" steps"):
            pass
        return self

    @property
    def loss(self) -> float:
        """The least held-out loss so far, of any head."""
        return min(self._least)

    def _train(self) -> Iterator[None]:
        step = last_gain = 0
        reached = current = math.inf
        while step - last_gain <= max(PATIENCE, last_gain / 2) and (1 + COOLING) * step < self._budget:
            for _ in range(max(15, step // 12)):
                step += 1
                self._step(RATE * min(1, step / 20), 10 / (step + 9))
                yield
            current = self._check()
            if current < reached - GAIN:
                reached = current
                last_gain = step
            if 2 * step >= STEPS[0] and self.loss > self.rival + HOPELESS:
                return
        if current > self.loss + OVERFITTED:
            return
        length = math.ceil(COOLING * step)
        for left in reversed(range(length)):
            self._step(RATE * left / length, min(1, 10 / length))
            yield
            if left % math.ceil(length / 4) == 0:
                self._check()

    def _by_head(self, output: Tensor, rows: Tensor) -> list[Tensor]:
        """Return each head's outputs [K m, ...], with the levels' effects, given all [K, O, m] at the `rows` [K, m]."""
        parts = output.transpose(0, 1).flatten(1).T.split(self._sizes, 1)
        if not self._effects:
            return list(parts)
        members = torch.arange(MEMBERS)[:, None]
        offsets = torch.stack([fit.offsets[members, rows] for fit in self._effects]).sum(0).flatten(0, 1)
        return [head.form.shifted(part, offsets) for head, part in zip(self._heads, parts)]

    def _step(self, rate: float, averaging: float) -> None:
        batch = next(self._batches)
        y = self._y[batch.flatten()]
        output, backward = self._weights.forward(self._inputs[batch])
        parts = zip(self._heads, self._by_head(output, batch))
        gradient = torch.cat([head.form.gradient(part, y).T * (head.weight / len(y)) for head, part in parts])
        backward(gradient.view(-1, *batch.shape).transpose(0, 1).contiguous(), self._gradient)
        self._optimizer.step([self._gradient.flat], rate)
        self._weights.decayed.mul_(1 - rate * weight_decay(self._unexplained, len(self._inputs)))
        self._weights.views["steps"].mul_(1 - rate * SMOOTHING)
        self._average.flat.lerp_(self._weights.flat, averaging)

    def _check(self) -> float:
        """Score the folds, keep the networks for each head that has gained, and return the least loss."""
        if self._effects:
            self._refit_effects()
        y = self._y[self.checked.flatten()]
        weight = self.checked_weight
        parts = self._by_head(self._average.forward(self._inputs[self.checked])[0], self.checked)
        losses = []
        for index, (head, part) in enumerate(zip(self._heads, parts)):
            by_widening = torch.stack([head.form.loss(part, y, factor) for factor in WIDENINGS]).double() @ weight
            losses.append(float(by_widening.nan_to_num(math.inf).min()))
            if losses[-1] <= self._least[index]:
                self.best[index] = self._trained(index)
                self._least[index] = losses[-1]
        first = self._heads[0]
        constant = first.start.float().expand(parts[0].shape)
        errors = [first.form.error(output, y).double() @ weight for output in (parts[0], constant)]
        self._unexplained = float((errors[0] / errors[1]).nan_to_num(1).clamp(0, 1))
        return min(losses)

    def _trained(self, index: int) -> Trained:
        networks = self._average.as_networks().with_last_layer(lambda last: last.split(self._sizes, -1)[index])
        return Trained(self._heads[index].form, networks, [fit.effects for fit in self._effects])

    def _refit_effects(self) -> None:
        form = self._heads[0].form
        every = torch.arange(len(self._inputs)).expand(MEMBERS, -1)
        outputs = torch.cat([self._average.forward(self._inputs[rows])[0] for rows in every.split(BATCH, 1)], 2)
        y = self._y[every.flatten()]
        for fit in self._effects:
            terms = form.newton_terms(self._by_head(outputs, every)[0], y)
            fit.refit(*(term.float().unflatten(0, (MEMBERS, -1)) for term in terms))


def _once_each(y: Targets) -> Targets:
    """Return the targets with their rows' weights divided out, since a row is drawn in proportion to its weight."""
    if y.weight is None:
        return y
    return y.with_weight(y.weight / y.row_weights.view(-1, *[1] * (y.weight.ndim - 1)))


def _checked_rows(folds: Folds, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return rows [K, m] that each member leaves out, and their weights [K m], which add up to 1. Filler has 0."""
    shuffled = permutation(len(weight), weight.device)
    count = int(folds.of_row.max()) + 1
    own = [shuffled[folds.of_row[shuffled] == member % count][:CHECKED_ROWS] for member in range(MEMBERS)]
    weights = pad_sequence([weight[rows] for rows in own], batch_first=True).flatten().double()
    return pad_sequence(own, batch_first=True), weights / weights.sum()


def _batches(weights: Tensor, size: int) -> Iterator[Tensor]:
    """Yield batches [K, size] for ever. A round has each row in proportion to its weight, by systematic sampling."""
    cumulative = weights.cumsum(1) / weights.sum(1, keepdim=True)
    length = size * max(8, math.ceil(weights.shape[1] / size))
    while True:
        positions = torch.stack([permutation(length, weights.device) for _ in weights])
        drawn = torch.searchsorted(cumulative, (positions + uniform(cumulative, MEMBERS, 1)) / length, right=True)
        yield from drawn.clamp(max=weights.shape[1] - 1).split(size, 1)
