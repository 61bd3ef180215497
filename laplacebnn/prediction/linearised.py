"""From a posterior and inputs to a `Predictive`: by linearising the network, or by sampling its weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import check_memory
from laplacebnn.core.runtime import differentiable, progress_bar
from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.inputs import Inputs, byte_size, count_rows, map_inputs, tensors_of
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.categorical import Bernoulli, Categorical
from laplacebnn.likelihoods.gaussian import Gaussian, HeteroscedasticGaussian
from laplacebnn.likelihoods.hessian_sqrt import IdentitySqrt
from laplacebnn.model.batched import BatchedNetwork
from laplacebnn.model.model import Model
from laplacebnn.prediction.classes import BernoulliForecast, CategoricalForecast
from laplacebnn.prediction.forecast import Calibration, Forecast
from laplacebnn.prediction.heteroscedastic import HeteroscedasticForecast
from laplacebnn.prediction.input_batches import InputBatches
from laplacebnn.prediction.normal import NormalForecast
from laplacebnn.prediction.predictive import Chunk, Predictive

KEPT_BYTES = 64 * 2**20
#: With more classes or outputs than this, only their variances are found, and not their covariance.
LARGEST_GROUP = 300
UNCALIBRATED = Calibration()
FORECASTS: dict[type, type[Forecast]] = {
    Gaussian: NormalForecast,
    Categorical: CategoricalForecast,
    Bernoulli: BernoulliForecast,
    HeteroscedasticGaussian: HeteroscedasticForecast,
}


def forecast(likelihood: Likelihood, centre: Tensor, covariance: Tensor | None, calibration: Calibration) -> Forecast:
    if not (centre.isfinite().all() and (covariance is None or covariance.sum().isfinite())):
        raise ValueError("The network's output or its gradient is NaN or infinite on some rows. Check x.")
    kind = next((kind for given, kind in FORECASTS.items() if isinstance(likelihood, given)), Forecast)
    return kind(likelihood, centre, covariance, calibration)


def mixture(members: Sequence[Forecast]) -> Forecast:
    """The equal mixture of linearised forecasts, whose noise levels may differ."""
    first = members[0]
    if len(members) == 1:
        return first
    centre, covariance = torch.cat([m.centre for m in members]), torch.cat([m.covariance for m in members])  # type: ignore[misc]
    mixed = forecast(first.likelihood, centre, covariance, first.calibration)
    if isinstance(mixed, NormalForecast):
        mixed.betas = torch.stack([member.likelihood.scale(centre.device) for member in members])
    return mixed


def output_group(likelihood: Likelihood, output: Tensor) -> int:
    """How many neighbouring outputs are predicted jointly."""
    return 1 if isinstance(likelihood, Bernoulli) or output.shape[-1] > LARGEST_GROUP else output.shape[-1]


def jacobian_floats(state: LocalQuadratic, probe: Inputs, outputs: int) -> int:
    """The working numbers that a row's Jacobian and covariance take."""
    jacobians = state.curvature.jacobians
    cost = jacobians.numel(state.model.weights, probe)
    lazy = cost.direction == 0 and not state.curvature.complete and not state.factor.direction_floats()
    each = cost.direction + cost.squaring + state.factor.direction_floats()
    width = outputs // cost.positions
    floats = cost.inputs + outputs * (2 * each + (1 if lazy and width > LARGEST_GROUP else width))
    what = f"The Jacobian of one row's {outputs:,} outputs"
    check_memory(16 * floats, jacobians.network.device, what, "Predict by sampled weights, with samples=.")
    return floats


def jacobian_forecast(
    state: LocalQuadratic, output: Tensor, jacobian: Jacobian, calibration: Calibration = UNCALIBRATED
) -> Forecast:
    group = output_group(state.model.likelihood, output)
    covariance = state.factor.output_covariance(jacobian, group).reshape(1, len(output), -1, group, group)
    return forecast(state.model.likelihood, output[None], covariance, calibration)


def linearised_forecast(state: LocalQuadratic, calibration: Calibration, graph: bool, x: Inputs) -> Forecast:
    with torch.set_grad_enabled(graph):
        output, jacobian = state.curvature.jacobians(state.model.weights, x, IdentitySqrt, graph)
        return jacobian_forecast(state, output, jacobian, calibration)


def linearised(state: LocalQuadratic, x: Any, progress: bool, calibration: Calibration = UNCALIBRATED) -> Predictive:
    return committee([state], x, progress, calibration, _unchanged)


def _unchanged(forecast: Forecast) -> Forecast:
    return forecast


def _mixed(
    states: Sequence[LocalQuadratic],
    calibration: Calibration,
    finish: Callable[[Forecast], Forecast],
    graph: bool,
    x: Inputs,
) -> Forecast:
    return finish(mixture([linearised_forecast(state, calibration, graph, x) for state in states]))


def committee(
    states: Sequence[LocalQuadratic],
    x: Any,
    progress: bool,
    calibration: Calibration,
    finish: Callable[[Forecast], Forecast],
) -> Predictive:
    """The equal mixture of linearised networks of one shape. `finish` may change its units."""
    grad_enabled, state = torch.is_grad_enabled(), states[0]
    with differentiable():
        feed = InputBatches(state.model, x, grad_enabled)
        floats = feed.row_numel + jacobian_floats(state, feed.example_batch, feed.example[0].numel())
        return _predictive(
            state.model, feed, partial(_mixed, states, calibration, finish, feed.graph), floats, progress
        )


def sampled(model: Model, draw: Callable[..., Tensor], x: Any, samples: int, seed: int, progress: bool) -> Predictive:
    check_count("samples", samples)
    grad_enabled = torch.is_grad_enabled()
    with differentiable():
        feed = InputBatches(model, x, grad_enabled, linearised=False)
        weights = draw(samples, seed=seed)
        ensemble = BatchedNetwork(model.function, weights[0], feed.example_batch, feed.row_numel)

        def compute(batch: Inputs) -> Forecast:
            with torch.set_grad_enabled(feed.graph):
                return forecast(model.likelihood, ensemble(weights, batch), None, UNCALIBRATED)

        return _predictive(model, feed, compute, feed.row_numel + samples * feed.example[0].numel(), progress)


def _predictive(
    model: Model, feed: InputBatches, compute: Callable[[Inputs], Forecast], row_numel: int, progress: bool
) -> Predictive:
    chunks, kept, row_bytes = [], 0.0, 0.0
    with progress_bar("Predicting", progress, total=feed.rows, unit=" rows") as bar:
        for x in feed.batches(row_numel):
            rows = count_rows(x)
            if kept > KEPT_BYTES and not feed.graph and rows * row_bytes > 4 * byte_size(*tensors_of(x)):
                chunks.append(Chunk(rows, partial(compute, map_inputs(Tensor.clone, x))))
            else:
                found = compute(x)
                chunks.append(Chunk(rows, partial(found.take, slice(None))))
                row_bytes = byte_size(found.centre, found.covariance) / rows
                kept += rows * row_bytes
            bar.update(rows)
    return Predictive(model.likelihood, chunks, feed.example[:1], progress)
