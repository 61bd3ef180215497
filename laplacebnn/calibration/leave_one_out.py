"""The one step by which a posterior is calibrated on its own training rows, each predicted as if left out."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from laplacebnn.calibration import confidence
from laplacebnn.calibration.fitting import CLEAR_GAIN, HeldOut, calibrate, can_calibrate, held_out_loss
from laplacebnn.calibration.held_out import TRAINING_TEMPERATURES, predict_rows
from laplacebnn.calibration.noise import Residuals, fit_noise, scaled
from laplacebnn.calibration.reference import reference_curvature, trainable_size
from laplacebnn.calibration.sample import as_repeats, inputs_of, is_table, sample_rows
from laplacebnn.calibration.trained import mean_leverage, outputs_left_out
from laplacebnn.core.errors import warn
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.noise import target_transform
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.linearised import Linearised
from laplacebnn.prediction.route import Route

#: The most rows to leave out, and the most outputs of a row that can have a noise or a widening of their own.
MOST_ROWS = 4096
MOST_OUTPUTS = 64
#: The lowest temperature of a trained network. At a mode the linearised classifier is never overconfident.
LOWEST_TEMPERATURE = 0.05
#: A network has memorised numbers above this mean leverage, and labels above and below these two accuracies.
MEMORISED_LEVERAGE = 0.92
MEMORISED_ACCURACIES = (0.98, 0.82)


def has_few_outputs(problem: Problem) -> bool:
    """Return whether a row's output is a short vector, and depends on no other row."""
    shape = problem.example_output.shape
    return len(shape) == 2 and shape[1] <= MOST_OUTPUTS and not problem.network.rows_interact


def can_fit_noise(quadratic: LocalQuadratic, problem: Problem) -> bool:
    """Return whether a `Noise` can stand for 1/beta: the model is no curve, and no target has a sigma or a limit."""
    is_plain = quadratic.statistics.hold_at_any_beta
    return is_plain and has_few_outputs(problem) and "noise" in quadratic.model.defaults.checks


def has_trained_weights(model: Model, problem: Problem, searched: bool) -> bool:
    """Return whether some weights were trained on the rows before the fit, and so are not at a mode."""
    if not model.defaults.may_have_hidden_units:
        return False
    return model.dim < trainable_size(model) or not (searched or problem.linear)


class LeaveOneOut:
    """Calibrates a posterior by a sample of its training rows.

    Parameters
    ----------
    quadratic : LocalQuadratic
    problem : Problem
        The rows on which it was fitted.
    searched : bool
        Whether the fit found the free weights. Any others that require grad were trained on the same rows.
    requested : bool
        Whether the user asked for it. A temperature or Student-t tails then need no clear evidence.
    """

    def __init__(self, quadratic: LocalQuadratic, problem: Problem, searched: bool, requested: bool = False) -> None:
        model = quadratic.model
        self._quadratic = quadratic
        self._searched = searched
        self._requested = requested
        self._is_trained = has_trained_weights(model, problem, searched)
        own_rows = problem.before_features or problem
        self._reference = None
        if self._is_trained and has_few_outputs(problem) and quadratic.statistics.hold_at_any_beta:
            self._reference = reference_curvature(quadratic, own_rows)
        # Cached features save a pass through the frozen layers, where nothing needs the inputs themselves.
        self._problem = own_rows if self._reference or is_table(own_rows) else problem
        self._route = Route.of_problem(quadratic, self._problem)

    def calibration(self) -> Calibration:
        """Return the correction that the rows plainly call for, if any."""
        return self._of_classes() if self._quadratic.model.likelihood.is_classification else self._of_numbers()

    def _predicted(self, count: int) -> tuple[list[Batch], list[HeldOut]]:
        """Return about `count` of the rows, and the posterior's predictions of them."""
        sample = sample_rows(self._problem, count) if count else []
        if not self._problem.network.rows_interact:
            sample = as_repeats(sample, count)
        return self.predicted(sample)

    def predicted(self, rows: Iterable[Batch]) -> tuple[list[Batch], list[HeldOut]]:
        """Return the rows in batches that fit the memory, and the posterior's uncalibrated predictions of them."""
        batches = [piece for batch in rows for piece in self._problem.split(batch, self._route.batch_rows)]
        return batches, list(predict_rows(Linearised(self._quadratic), batches, self._route))

    def left_out(self, batches: list[Batch], fitted: list[HeldOut]) -> list[HeldOut]:
        """Return what the predictions would be, had each row been left out of the fit and of any training."""
        linearised = Linearised(self._quadratic)
        # With no weights a row is all its copies. That option forgives rounding, but would hide rows that are foreign.
        left_out = [
            HeldOut(linearised.left_out(mixture, y, not self._requested and y.weight is None), y)
            for mixture, y in fitted
        ]
        if self._reference is None:
            return left_out
        if self._reference is not self._quadratic:
            linearised = Linearised(self._reference)
            fitted = list(predict_rows(linearised, batches, linearised.route(batches[0].x)))
        outputs = outputs_left_out(self._reference, batches, fitted).split([len(y) for _, y in batches])
        for (mixture, _), output in zip(left_out, outputs):
            mixture.means = output[None]
        return left_out

    def _of_classes(self) -> Calibration:
        batches, fitted = self._predicted(confidence.affordable_rows(self._problem, self._route))
        if sum(float(y.entry_weights.sum()) for _, y in batches) < confidence.LEAST_LABELS:
            return UNCALIBRATED
        # At a true mode with the whole curvature, some loss of confidence is MacKay's moderation and is right.
        tolerance = 0.1 if self._searched and self._quadratic.curvature.is_full else 0.02
        warranted = confidence.warranted_temperature(fitted, 0 if self._requested else tolerance)
        if self._reference is None and self._requested:
            lowest, highest = TRAINING_TEMPERATURES
            return calibrate(self.left_out(batches, fitted), (lowest, max(highest, warranted)))[0]
        if self._reference is None:
            if warranted == 1 or self._is_trained:  # the posterior's own curvature cannot undo a training
                return Calibration(warranted)
            return confidence.fit_temperature(self.left_out(batches, fitted), 1, warranted)
        left_out = self.left_out(batches, fitted)
        seen = confidence.accuracy(fitted)
        unseen = confidence.accuracy(left_out)
        if seen > MEMORISED_ACCURACIES[0] and unseen < MEMORISED_ACCURACIES[1]:
            _warn_memorised(f"it gets {seen:.0%} of their labels right, but about {unseen:.0%} if each is left out")
        return confidence.fit_temperature(left_out, LOWEST_TEMPERATURE, warranted)

    def _of_numbers(self) -> Calibration:
        leverage = None
        if self._reference is not None:
            leverage = mean_leverage(self._reference)
            if leverage > MEMORISED_LEVERAGE and self._reference.curvature.is_full:
                _warn_memorised(f"it has {leverage:.2f} well-determined weights for each target")
        batches, fitted = self._predicted(MOST_ROWS)
        left_out = self.left_out(batches, fitted)
        calibration = UNCALIBRATED
        if can_fit_noise(self._quadratic, self._problem):
            residuals = self._residuals(batches, fitted, left_out)
            calibration = fit_noise(residuals, 1 / self._quadratic.model.betas, leverage)
        was_rescaled = calibration.epistemic != 1
        if not (self._requested or (was_rescaled and can_calibrate(self._quadratic.model.likelihood))):
            return calibration
        if calibration.corrects_rows:
            corrections = (calibration.at(x, mixture.means[0]) for (x, _), (mixture, _) in zip(batches, fitted))
            left_out = [HeldOut(mixture.corrected(own), y) for (mixture, y), own in zip(left_out, corrections)]
        tails, loss = calibrate(left_out, TRAINING_TEMPERATURES)
        if not (self._requested or loss < held_out_loss(left_out, UNCALIBRATED) - CLEAR_GAIN):
            return calibration
        if was_rescaled:  # the tails then change no variance, so that drawn functions agree with the predictive
            return replace(scaled(calibration, tails.variance_factor), spread=1 - 2 / tails.dof, dof=tails.dof)
        return replace(calibration, spread=tails.spread, dof=tails.dof)

    def _residuals(self, batches: list[Batch], fitted: list[HeldOut], left_out: list[HeldOut]) -> Residuals:
        transform = target_transform(self._quadratic.model.likelihood)
        return Residuals(
            x=torch.cat([inputs_of(batch) for batch in batches]) if is_table(self._problem) else None,
            outputs=torch.cat([mixture.means[0] for mixture, _ in fitted]).double(),
            squares=torch.cat([(transform.inv(y.values) - mixture.means[0]).square() for mixture, y in left_out]),
            variances=torch.cat([mixture.output_variance() for mixture, _ in left_out]),
            weights=torch.cat([y.entry_weights for _, y in batches]).double(),
        )


def _warn_memorised(sign: str) -> None:
    warn(
        f"The network has memorised its training rows: {sign}. They cannot show how far it errs on new rows, so the "
        "predictive may be overconfident. Pass rows that it has not seen to lb.tune(posterior, validation=...)."
    )
