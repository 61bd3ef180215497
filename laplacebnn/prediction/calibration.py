"""A temperature for classes, or Student-t tails for regression, fitted to rows that the forecasts have not seen."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from scipy import optimize
from torch import Tensor

from laplacebnn.core.memory import batch_rows
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.types import Source
from laplacebnn.data.batch import Batch
from laplacebnn.prediction.classes import CategoricalForecast
from laplacebnn.prediction.forecast import Calibration, Forecast
from laplacebnn.prediction.linearised import UNCALIBRATED, linearised_forecast
from laplacebnn.prediction.normal import NormalForecast, student_log_density

LEAST_DOF, MOST_DOF = 3.0, 1000.0
#: The linearised classifier is underconfident on its training rows, and separable rows would push on for ever.
TRAINING_TEMPERATURES = (1.0, 3.0)
VALIDATION_TEMPERATURES = (0.1, 10.0)


class Scored(NamedTuple):
    forecast: Forecast
    y: Tensor


def loss(rows: Sequence[Scored], calibration: Calibration) -> float:
    """The negative log-likelihood of all the rows, or infinity where it is not a number."""
    total = 0.0
    for forecast, y in rows:
        step = batch_rows(forecast.floats("log_prob"), y.device)
        for start in range(0, forecast.rows, step):
            part = forecast.take(slice(start, start + step))
            part.calibration = calibration
            total -= float(part.log_prob(y[start : start + step]).sum(dtype=torch.float64))
    return total if math.isfinite(total) else math.inf


def least_on_log_scale(function: Callable[[float], float], low: float, high: float) -> tuple[float, float]:
    """Where a function of a positive number is least, to a few percent, and its value there."""
    found = optimize.minimize_scalar(
        lambda log: min(function(math.exp(log)), 1e100),
        bounds=(math.log(low), math.log(high)),
        options={"xatol": 0.03},
    )
    return math.exp(found.x), float(found.fun)


def calibrate(rows: Sequence[Scored], temperatures: tuple[float, float]) -> tuple[Calibration, float]:
    """The best calibration, and its loss."""
    if isinstance(rows[0].forecast, NormalForecast):
        return _tails(rows)
    if isinstance(rows[0].forecast, CategoricalForecast):
        temperature, value = least_on_log_scale(lambda value: loss(rows, Calibration(value)), *temperatures)
        return Calibration(temperature), value
    return UNCALIBRATED, loss(rows, UNCALIBRATED)


def _tails(rows: Sequence[Scored]) -> tuple[Calibration, float]:
    terms = [(*f.distances(y), f.centre[0, 0].numel()) for f, y in rows if isinstance(f, NormalForecast)]
    count = sum(y.numel() for _, y in rows)

    def mean_loss(point: Sequence[float]) -> float:
        spread, dof = math.exp(point[0]), 1 / point[1]
        each = (student_log_density(d / spread, log_det + size * point[0], size, dof) for d, log_det, size in terms)
        return -sum(float((table.logsumexp(0) - math.log(len(table))).sum()) for table in each) / count

    typical = torch.cat([distance.mean(0) / size for distance, _, size in terms]).median()
    start = [math.log(max(2 * float(typical), 1e-12)), 0.1]
    found = optimize.minimize(mean_loss, start, bounds=[(start[0] - 25, start[0] + 25), (1 / MOST_DOF, 1 / LEAST_DOF)])
    dof = math.inf if found.x[1] < 1.01 / MOST_DOF else 1 / float(found.x[1])
    calibration = Calibration(spread=math.exp(found.x[0]), dof=dof)
    return calibration, loss(rows, calibration)


def left_out_forecast(state: LocalQuadratic, batch: Batch) -> Forecast:
    """What the linearised network would predict for each of these training rows, had it not seen that row.

    With S = J A^-1 J' and L the row's curvature in its outputs, the covariance becomes (I - S L)^-1 S, and the
    output moves by that times the error's gradient.
    """
    forecast = linearised_forecast(state, UNCALIBRATED, False, batch.x)
    assert forecast.covariance is not None
    likelihood, output, covariance = forecast.likelihood, forecast.centre[0].double(), forecast.covariance[0].double()
    likelihood.check_shapes(output, batch.y)
    # Any other A does not hold L in full, so taking it out could leave less than nothing.
    if state.curvature.complete and type(state.source) is Source:
        root, eye = likelihood.root(output, batch.y), torch.eye(covariance.shape[-1], device=output.device).to(output)
        units = eye.repeat(1, covariance.shape[1])[:, None].expand(-1, len(output), -1)
        bend = torch.stack([(root.matvec(unit).view(output.shape) * state.scale).flatten(1) for unit in units], -1)
        widened = torch.linalg.solve_ex((1 + 1e-9) * eye - covariance @ bend.view(covariance.shape), covariance).result
        possible = (widened.diagonal(dim1=-2, dim2=-1) >= 0.99 * covariance.diagonal(dim1=-2, dim2=-1) - 1e-12).all(-1)
        if (~possible).sum() > max(1, possible.numel() // 20):
            raise ValueError("leave_one_out needs the rows that the posterior was fitted on. Use validation= instead.")
        covariance = ((widened + widened.mT) / 2).where(possible[..., None, None], covariance)
    with torch.enable_grad():
        leaf = output.clone().requires_grad_()
        slope = torch.autograd.grad(-likelihood.log_prob(leaf, batch.y).sum(), leaf)[0]
    moved = output + (covariance @ slope.reshape(*covariance.shape[:-1], 1)).view(output.shape)
    forecast.centre, forecast.covariance = moved[None], covariance[None]
    return forecast
