"""Which scale and which kinds of member a table gets, and their weights by stacking (Yao et al. 2018)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.random import permutation, seeded
from laplacebnn.core.settings import torch_threads
from laplacebnn.estimators.deep_fitting import Scored, fit_members
from laplacebnn.estimators.deep_training import Trainer, full_steps
from laplacebnn.estimators.encoder import LongColumn
from laplacebnn.estimators.evidence import EvidenceMembers, MemberTrainer
from laplacebnn.estimators.rows import Rows
from laplacebnn.estimators.scales import Scale
from laplacebnn.estimators.sharing import Sharing
from laplacebnn.estimators.stack import Stack
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.quantiles import student_quantile

HIDDEN = 50
#: Deep members need this many rows, and at most this many features.
DEEP_ROWS = 64
DEEP_FEATURES = 2000
#: Up to this many rows, one real target gets a wide network too. By 60 rows it gains nothing.
WIDE_ROWS = 40
#: Up to this many rows, an evidence member has the full width, and needs no short trial.
SMALL_ROWS = 600
#: Beyond that, an evidence member's first layer has about this many weights at most, or without a noise level a
#: third of them, since such fits take many more rounds.
MOST_WEIGHTS = 900
#: It has fewer, down to that third, where its Hessian would take more products than this.
MOST_PRODUCTS = 1_400_000_000
#: Beyond `LONG_ROWS`, an evidence member is first tried on `TRIAL_ROWS`.
LONG_ROWS = 1600
TRIAL_ROWS = 500
#: The most rows whose held-out densities set a calibration and the weights.
SCORED_ROWS = 6000
#: The stacking weight with which a trial earns all the rows, and then one evidence member earns the others.
WORTH_MORE = 0.25
#: The deep members take this many steps on each scale before one is chosen.
TRIAL_STEPS = 250


def stacking_weight(first: Tensor, second: Tensor, weight: Tensor) -> float:
    """Return the weight of `first` in the mixture that scores best, given two sets of held-out log densities."""

    def loss(share: float) -> float:
        mixed = torch.logaddexp(first + np.log(share), second + np.log1p(-share))
        # A Beta(2, 2) prior keeps a few rows from giving all the weight to one kind.
        return -float(weight @ mixed) - np.log(share * (1 - share))

    share = float(optimize.minimize_scalar(loss, bounds=(1e-6, 1 - 1e-6)).x)
    return share if 0.01 < share < 0.99 else float(round(share))  # a kind with less weight is not worth its time


def _has_automatic_width(options: Any) -> bool:
    return isinstance(options.hidden, str) and options.hidden == "auto"


def is_automatic(options: Any) -> bool:
    """Return whether the fit may choose its kinds of member."""
    return _has_automatic_width(options) and options.n_members is None


class Stacker:
    """One fit of a committee, which chooses the scale and the members.

    `options` is the estimator, of which only the parameters are read. If the rows have groups, the result is for rows
    of new ones. `long_columns` is as in `Trainer`.
    """

    def __init__(
        self, rows: Rows, options: Any, random: np.random.RandomState, long_columns: Sequence[LongColumn]
    ) -> None:
        self.rows = rows
        self.long_columns = long_columns
        self.options = options
        self.random = random
        self.hidden = HIDDEN if _has_automatic_width(options) else options.hidden
        count, features = rows.x.shape
        self.has_deep = is_automatic(options) and count >= DEEP_ROWS and features <= DEEP_FEATURES
        self.has_wide = is_automatic(options) and features < count <= WIDE_ROWS
        with seeded(0, CPU):
            self.order = permutation(count, CPU)

    def _evidence(self, rows: Rows, scale: Scale) -> MemberTrainer:
        hidden = self.hidden
        # Many outputs need the width, and their fit takes the cheap Kronecker factors anyway.
        if self.has_deep and len(self.rows.x) > SMALL_ROWS and scale.outputs <= 4:
            weights = MOST_WEIGHTS if scale.has_noise else MOST_WEIGHTS // 3
            weights = min(weights, max(MOST_WEIGHTS // 3, math.isqrt(MOST_PRODUCTS // len(rows.x))))
            hidden = int(np.clip(weights // (rows.x.shape[1] + 1), 3, HIDDEN))
        return MemberTrainer.of_networks(rows, scale, hidden, self.options, self.random)

    def fit(self, candidates: Sequence[Scale], steps: int | None = None) -> Stack:
        """Return the members, on the best of the `candidates`. Deep ones take at most so many `steps`."""
        if not self.has_deep:
            return self._without_deep(self._scale_by_evidence(candidates))
        seed = self.random.randint(2**31 - 1)
        scale, trainer = self._best_trial(candidates, steps or full_steps(len(self.order)), seed)
        if self.rows.groups is None:
            return self._with_evidence(scale, trainer, seed)
        scored = self.order[:SCORED_ROWS]
        deep, _, held_out = self._finished(trainer, scored, seed)
        deep = replace(deep, calibration=self._for_few_groups(deep.calibration, scale))
        return Stack(scale, None, deep, 1.0, sharing=Sharing.of([held_out], self.rows.groups, scored))

    def _finished(self, trainer: Trainer, scored: Tensor, seed: int) -> Scored:
        # One thread is as fast at this size, and its rounding does not depend on the machine's cores.
        with seeded(seed + 1, CPU), torch_threads(1):
            return fit_members(trainer.run(bool(self.options.verbose)), scored, self.options.calibrate)

    def _best_trial(self, candidates: Sequence[Scale], steps: int, seed: int) -> tuple[Scale, Trainer]:
        """Train on each scale for a while, and return the one that gives the user's targets the highest density.

        A long category has only its effects in those trials. One more gives it its features too, for its interactions.
        """
        progress = bool(self.options.verbose)
        varies = (self.rows.x != self.rows.x[0]).any(0)
        of_levels = torch.stack([torch.zeros_like(varies), *(own.features for own in self.long_columns)]).any(0)

        def started(scale: Scale, used: Tensor = varies & ~of_levels) -> tuple[Scale, Trainer]:
            rows = scale.for_fitting(self.rows)
            with seeded(seed, CPU), torch_threads(1):  # so that all have the same folds
                trainer = Trainer(rows, scale.heads(rows.y), used if used.any() else ~used, self.long_columns, steps)
                return scale, trainer.run(progress, TRIAL_STEPS)

        def score(trial: tuple[Scale, Trainer]) -> float:
            scale, trainer = trial
            log_jacobians = self._log_jacobians(scale, trainer.rows)[trainer.checked.flatten()]
            return float(log_jacobians @ trainer.checked_weight) - trainer.loss

        scale, trainer = max(map(started, candidates), key=score) if candidates[1:] else started(candidates[0])
        if (varies & of_levels).any():
            with_features = started(scale, varies)[1]
            if with_features.loss < trainer.loss - len(self.order) ** -0.5:  # about a standard error
                return scale, with_features
        return scale, trainer

    def _log_jacobians(self, scale: Any, fitted: Rows) -> Tensor:
        return scale.log_jacobian(self.rows).where(fitted.y.is_measured, 0).sum(1)

    def _scale_by_evidence(self, candidates: Sequence[Scale]) -> Scale:
        """Return the scale on which one evidence member gives the user's targets the highest held-out density."""
        if len(candidates) == 1:
            return candidates[0]
        seed = self.random.randint(2**31 - 1)
        scored = self.order[:TRIAL_ROWS]

        def score(scale: Scale) -> float:
            fitted = scale.for_fitting(self.rows)
            rows = fitted.take(scored)
            fit = MemberTrainer.of_networks(rows, scale, self.hidden, self.options, np.random.RandomState(seed))
            return float(rows.y.row_weights @ (fit.fit(1).scored(rows)[1] + self._log_jacobians(scale, fitted)[scored]))

        return max(candidates, key=score)

    def _for_few_groups(self, calibration: Calibration, scale: Scale) -> Calibration:
        """Return the calibration with heavier tails, since G groups give their spread only G - 1 degrees of freedom."""
        if not (scale.has_noise and self.options.calibrate):
            return calibration
        dof = 1 / (1 / calibration.dof + 1 / (self.rows.group_count - 1))
        # Below 3 the variance would not be finite, so a wider scale gives the 95% interval instead.
        factor = student_quantile(0.975, max(dof, 2.0)) / student_quantile(0.975, max(dof, 3.0))
        return replace(calibration, spread=calibration.spread * factor**2, dof=max(dof, 3.0))

    def _without_deep(self, scale: Scale) -> Stack:
        rows = scale.for_fitting(self.rows)
        fit = self._evidence(rows, scale).fit()
        if rows.groups is not None:
            evidence, sharing = fit.scored_by_groups()
            fit.warn()
            calibration = self._for_few_groups(evidence.calibration, scale)
            return Stack(scale, EvidenceMembers(evidence.posteriors, calibration), sharing=sharing)
        evidence, densities = fit.scored(rows)
        if not (self.has_wide and scale.has_noise and scale.outputs == 1):
            fit.warn()
            return Stack.of(scale, evidence)
        wide, wide_densities = MemberTrainer.of_wide(rows, scale, self.options).fit().scored(rows)
        weight = stacking_weight(wide_densities, densities, rows.y.row_weights)
        fit.warn(has_other_signal=weight > 1 - WORTH_MORE)
        return Stack.of(scale, evidence, wide, weight)

    def _with_evidence(self, scale: Scale, trainer: Trainer, seed: int) -> Stack:
        """Return the deep members beside as many evidence members as earn their time.

        Those are costly. So one is tried first, briefly unless the table is small, and on a part of the rows if it is
        long. The rest of the search, the rows and the members follow only if it earns `WORTH_MORE`.
        """
        rows = trainer.rows
        is_long = len(rows.x) > LONG_ROWS
        is_small = len(rows.x) <= SMALL_ROWS
        scored = self.order[TRIAL_ROWS * is_long :][:SCORED_ROWS]
        held_out = rows.take(scored)
        row_weights = held_out.y.row_weights

        fit = self._evidence(rows.take(self.order[:TRIAL_ROWS]) if is_long else rows, scale)
        if not is_small:
            fit.cut_short()
        evidence, densities = fit.fit(1).scored(held_out, were_fitted=not is_long)
        trainer.rival = -float(row_weights @ densities / row_weights.sum())
        deep, deep_densities, _ = self._finished(trainer, scored, seed)
        weight = stacking_weight(densities, deep_densities, row_weights)

        def weighed(fit: MemberTrainer) -> tuple[EvidenceMembers, float]:
            members, densities = fit.scored(held_out)
            return members, stacking_weight(densities, deep_densities, row_weights)

        if weight >= WORTH_MORE and not is_small:
            fit = self._evidence(rows, scale)
            if is_long:
                fit.keep_to_budget()
            evidence, weight = weighed(fit.fit(1))
        if weight >= WORTH_MORE and len(fit.models) > 1:
            evidence, weight = weighed(fit.fit())
        if weight >= WORTH_MORE:
            fit.warn()
        return Stack.of(scale, evidence, deep, 1 - weight)
