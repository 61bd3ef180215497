"""Which scale and which kinds of member a table gets, and their weights by stacking (Yao et al. 2018)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.random import permutation, seeded
from laplacebnn.core.settings import torch_threads
from laplacebnn.estimators.deep import DeepMembers
from laplacebnn.estimators.deep_training import full_steps
from laplacebnn.estimators.evidence import EvidenceMembers, MemberTrainer
from laplacebnn.estimators.rows import Rows
from laplacebnn.estimators.scales import Scale

HIDDEN = 50
#: Deep members need this many rows, and at most this many features.
DEEP_ROWS = 64
DEEP_FEATURES = 2000
#: Up to this many rows, one real target gets a wide network too. By 60 rows it gains nothing.
WIDE_ROWS = 40
#: Up to this many rows, every evidence member is fitted, at the full width.
SMALL_ROWS = 600
#: Beyond that, an evidence member's first layer has about this many weights at most, or without a noise level a
#: third of them, since such fits take many more rounds.
MOST_WEIGHTS = 900
#: Beyond `LONG_ROWS`, an evidence member is first tried on `TRIAL_ROWS`.
LONG_ROWS = 1600
TRIAL_ROWS = 500
#: The most rows whose held-out densities set a calibration and the weights.
SCORED_ROWS = 6000
#: The stacking weight with which a trial earns all the rows, and then one evidence member earns the others.
WORTH_MORE = 0.3


def stacking_weight(first: Tensor, second: Tensor, weight: Tensor) -> float:
    """Return the weight of `first` in the mixture that scores best, given two sets of held-out log densities."""

    def loss(share: float) -> float:
        mixed = torch.logaddexp(first + np.log(share), second + np.log1p(-share))
        # A Beta(2, 2) prior keeps a few rows from giving all the weight to one kind.
        return -float(weight @ mixed) - np.log(share * (1 - share))

    share = float(optimize.minimize_scalar(loss, bounds=(1e-6, 1 - 1e-6)).x)
    return share if 0.01 < share < 0.99 else float(round(share))  # a kind with less weight is not worth its time


class Stacker:
    """One fit of a committee, which chooses the scale and the members.

    `options` is the estimator, of which only the parameters are read.
    """

    def __init__(self, rows: Rows, options: Any, random: np.random.RandomState) -> None:
        self.rows = rows
        self.options = options
        self.random = random
        is_automatic = isinstance(options.hidden, str) and options.hidden == "auto"
        self.hidden = HIDDEN if is_automatic else options.hidden
        count, features = rows.x.shape
        is_automatic = is_automatic and options.n_members is None
        self.has_deep = is_automatic and count >= DEEP_ROWS and features <= DEEP_FEATURES
        self.has_wide = is_automatic and features < count <= WIDE_ROWS
        with seeded(0, CPU):
            self.order = permutation(count, CPU)

    def _on(self, scale: Scale) -> Rows:
        return self.rows._replace(y=scale.for_fitting(self.rows.y))

    def _evidence(self, rows: Rows, scale: Scale) -> MemberTrainer:
        hidden = self.hidden
        # Many outputs need the width, and their fit takes the cheap Kronecker factors anyway.
        if self.has_deep and len(self.rows.x) > SMALL_ROWS and scale.outputs <= 2:
            weights = MOST_WEIGHTS if scale.has_noise else MOST_WEIGHTS // 3
            hidden = int(np.clip(weights // (rows.x.shape[1] + 1), 3, HIDDEN))
        return MemberTrainer.of_networks(rows, scale, hidden, self.options, self.random)

    def _deep(self, scale: Scale, steps: int, scored: Tensor, seed: int) -> tuple[DeepMembers, Tensor]:
        # One thread is as fast at this size, and its rounding does not depend on the machine's cores.
        with seeded(seed, CPU), torch_threads(1):
            options = self.options
            return DeepMembers.fit(self._on(scale), scale, steps, scored, options.calibrate, bool(options.verbose))

    def choose_scale(self, candidates: Sequence[Any]) -> Scale:
        """Return the scale on which a short fit has the highest held-out density of the user's own targets."""
        if len(candidates) == 1:
            return candidates[0]
        seed = self.random.randint(2**31 - 1)
        scored = self.order[: SCORED_ROWS if self.has_deep else TRIAL_ROWS]
        y = self.rows.y[scored]

        def score(scale: Any) -> float:
            if self.has_deep:
                log_densities = self._deep(scale, min(full_steps(len(self.order)) // 4, 400), scored, seed)[1]
            else:
                rows = self._on(scale).take(scored)
                fit = MemberTrainer.of_networks(rows, scale, self.hidden, self.options, np.random.RandomState(seed))
                log_densities = fit.fit(1).scored(rows)[1]
            return float(y.row_weights @ (log_densities + scale.log_jacobian(y).where(y.is_measured, 0).sum(1)))

        return max(candidates, key=score)

    def fit(self, scale: Scale) -> tuple[EvidenceMembers, DeepMembers | EvidenceMembers | None, float]:
        """Return the evidence members, then any deep members or wide network, and the weight of this second kind.

        Evidence members are costly on a long table. So one is tried first, on a part of the rows, and the rest of the
        rows and of the members follow only if it earns `WORTH_MORE` beside the deep members.
        """
        rows = self._on(scale)
        count = len(rows.x)
        if not self.has_deep:
            fit = self._evidence(rows, scale).fit()
            evidence, densities = fit.scored(rows)
            if not (self.has_wide and scale.has_noise and scale.outputs == 1):
                fit.warn()
                return evidence, None, 0.0
            wide, wide_densities = MemberTrainer.of_wide(rows, scale, self.options).fit().scored(rows)
            weight = stacking_weight(wide_densities, densities, rows.y.row_weights)
            fit.warn(has_other_signal=weight > 1 - WORTH_MORE)
            return evidence, wide, weight

        is_long = count > LONG_ROWS
        scored = self.order[TRIAL_ROWS * is_long :][:SCORED_ROWS]
        deep, deep_densities = self._deep(scale, full_steps(count), scored, self.random.randint(2**31 - 1))
        held_out = rows.take(scored)

        def weighed(fit: MemberTrainer) -> tuple[EvidenceMembers, float]:
            members, densities = fit.scored(held_out, were_fitted=fit.rows is rows)
            return members, stacking_weight(densities, deep_densities, held_out.y.row_weights)

        fit = self._evidence(rows.take(self.order[:TRIAL_ROWS]) if is_long else rows, scale)
        if is_long:
            fit.cut_short()
        evidence, weight = weighed(fit.fit(None if count <= SMALL_ROWS else 1))
        if is_long and weight >= WORTH_MORE:
            fit = self._evidence(rows, scale)
            evidence, weight = weighed(fit.fit(1))
        if weight >= WORTH_MORE and len(fit.members) < len(fit.models):
            evidence, weight = weighed(fit.fit())
        if weight >= WORTH_MORE:
            fit.warn()
        return evidence, deep, 1 - weight
