"""What a fit does about the data for a user who states no alpha: it counts copies once, and standardises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.data.batch import Batch
from laplacebnn.data.copies import merge
from laplacebnn.data.inputs import tensors_of
from laplacebnn.likelihoods.general.fisher import support_of
from laplacebnn.likelihoods.general.quadrature import mean_and_variance
from laplacebnn.likelihoods.heteroscedastic import HeteroscedasticGaussian
from laplacebnn.likelihoods.noise import DEFAULT_BETA, NoiseLikelihood, has_default_beta
from laplacebnn.likelihoods.zero_inflated import ZeroInflated
from laplacebnn.model.data_checks import RESIDUAL_ROWS, ColumnMoments, DataMoments, explains_little
from laplacebnn.model.distributed import read_in_user_units
from laplacebnn.model.model import Model, standardised, with_units
from laplacebnn.model.problem import Problem
from laplacebnn.networks.perceptron import end_layers
from laplacebnn.networks.units import Units

#: With fewer distinct rows than this, equal rows may well be separate measurements.
FEWEST_DISTINCT = 10


def takes_defaults(model: Model) -> bool:
    """Return whether the user has left alpha to the library. A curve's parameters are in the user's own units."""
    has_alpha = model.defaults.unit_scale and len(model.alpha) > 0
    return has_alpha and (model.is_adapted or model.prior.alpha_is_default)


def read_adapted(model: Model, source: Any, prepare: Callable[[Problem], Problem]) -> Problem:
    """Return the problem for a search of a model that `takes_defaults`, standardised if it is a perceptron.

    `prepare` is given the problem before any pass over the rows, to refuse it or to change its rows. A model that an
    earlier fit standardised takes the units of these rows.
    """
    model = model.changed(is_adapted=True)
    if not _can_standardise(model):
        return prepare(read_in_user_units(model, source).standardised())
    # In the user's units, starting weights could overflow the likelihood.
    problem = prepare(read_in_user_units(model.replace(weights=0 * model.weights), source))
    model = problem.model.replace(weights=model.weights)
    x = problem.example_batch.x
    if not (isinstance(x, Tensor) and x.ndim == 2):
        return problem.with_start(model)
    adapted = with_units(model, _units(problem))
    if has_default_beta(model.likelihood):
        assert adapted.unit_map is not None
        adapted = adapted.replace(beta=DEFAULT_BETA / adapted.unit_map.units.y_scale.double().square().mean())
    statistics = problem.statistics(adapted.likelihood, model.weights)
    if not statistics.total.isfinite().all() or explains_little(problem, adapted, statistics):
        # The weights have not been trained on such rows, so they are a start for standardised ones.
        start = standardised(model).weights
        adapted = adapted.at_point(start).changed(standard_weights=start)
    return problem.with_start(adapted)


def _can_standardise(model: Model) -> bool:
    """Return whether all the weights of a perceptron are to be inferred, under a prior that knows no units."""
    prior = model.weight_prior
    is_whole = model.dim == model.function.module_size and model.guess is None
    return is_whole and prior.is_diagonal and prior.mean is None and end_layers(model.function) is not None


def _units(problem: Problem) -> Units:
    layers = end_layers(problem.network)
    assert layers is not None
    first, last = layers
    moments = DataMoments.of(problem, any_targets=not problem.model.likelihood.is_classification)
    assert moments.inputs is not None
    inputs = _shift_and_scale(moments.inputs, first.bias is not None)
    outputs = _output_units(problem, moments.targets, last.bias is not None)
    return Units(*(tensor.to(problem.model.dtype) for tensor in (*inputs, *outputs)))


def _shift_and_scale(moments: ColumnMoments, has_bias: bool) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation or, where no bias can take up a shift, 0 and the root mean square."""
    variance = moments.variance.where((moments.variance > 0) & has_bias, moments.mean_square)
    return moments.mean * has_bias, variance.where(variance > 0, 1).sqrt()


def _output_units(problem: Problem, moments: ColumnMoments | None, has_bias: bool) -> tuple[Tensor, Tensor]:
    """Return the shift and the scale [outputs] that carry the targets' units."""
    likelihood = problem.model.likelihood
    zeros = problem.example_output.new_zeros(problem.example_output.shape[1], dtype=torch.float64)
    if moments is None:
        return zeros, zeros + 1
    shift, scale = _shift_and_scale(moments, has_bias)
    if isinstance(likelihood, HeteroscedasticGaussian):
        return torch.cat([shift, 2 * scale.log()]), torch.cat([scale, torch.ones_like(scale)])
    if isinstance(likelihood, NoiseLikelihood):
        return (shift, scale) if likelihood.is_gaussian or not has_bias else _without_outliers(problem, shift, scale)
    if len(shift) != len(zeros):
        return zeros, zeros + 1
    # Of any other likelihood, see whether the mean is linear or exponential in the output.
    probes = torch.stack([zeros, zeros + 0.5, zeros + 1]).to(problem.example_output)
    low, middle, high = mean_and_variance(likelihood.distribution(probes), zeros.device)[0].double().view(3, -1)
    if torch.allclose(high - middle, middle - low, rtol=1e-4, atol=0) and (high != low).all():
        return (shift - low) / (high - low), scale / (high - low).abs()
    if torch.allclose(high / middle, middle / low, rtol=1e-4, atol=0):
        rate = moments.mean / _mean_exposure(problem)
        return ((rate / low).log() / (high / low).log()).nan_to_num(0, 0, 0), zeros + 1
    return zeros, zeros + 1


def _mean_exposure(problem: Problem) -> Tensor | float:
    if problem.example_batch.y.exposure is None:
        return 1.0

    def sums(batch: Batch) -> list[Tensor]:
        weight = batch.y.entry_weights.double()
        return [(weight * batch.y.options.get("exposure", 1)).sum(0), weight.sum(0)]

    total, count = problem.sum(sums)
    return total / count


def _without_outliers(problem: Problem, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """Return a centre and a scale from the bulk of the targets, for noise that is meant to ignore wild values."""
    sample = problem.data.sample_rows(10 * RESIDUAL_ROWS) or problem.data.example_rows(RESIDUAL_ROWS)
    values, order = sample.y.values.double().T.sort()
    counts = sample.y.entry_weights.double().T.gather(1, order).cumsum(1).contiguous()
    places = torch.searchsorted(counts, counts[:, -1:] * mean.new_tensor([0.16, 0.84]))
    low, high = values.gather(1, places).T
    weights = counts.diff(prepend=0 * counts[:, :1])
    centre = (weights * values.clamp(low[:, None], high[:, None])).sum(1) / counts[:, -1]
    has_spread = high > low
    return centre.where(has_spread, mean), ((high - low) / 2).where(has_spread, std)


def without_copies(problem: Problem) -> Problem:
    """Return the problem with each exact copy of a row left out, if the targets are continuous and in this process.

    A copy is no new measurement, and a fit that took it for one would follow its noise. Stated weights stay as given.
    """
    table = problem.data.full_batch
    likelihood = problem.model.likelihood
    problem = problem.with_model(problem.model.changed(copies=0))
    if table is None or problem.network.rows_interact or problem.links or set(table.y.options) - {"sigma"}:
        return problem
    if isinstance(problem.model.likelihood, ZeroInflated):  # its zeros are equal without being copies
        return problem
    support = None if likelihood.is_classification else support_of(likelihood.distribution(problem.example_output))
    if support is None or support.is_discrete or not _has_equal_targets(table):
        return problem
    x = torch.cat([tensor.reshape(len(table.y), -1).to(CPU, torch.float64) for tensor in tensors_of(table.x)], 1)
    first, _, has_replicates = merge(x, table.y.map(Tensor.cpu))
    if has_replicates or not FEWEST_DISTINCT <= len(first) < len(x):
        return problem
    data = problem.data.map_batches(lambda batch: batch.take(first.to(table.y.device)), len(x), len(x))
    assert data is not None
    return problem.with_data(data.cached()).with_model(problem.model.changed(copies=len(x) - len(first)))


def _has_equal_targets(table: Batch) -> bool:
    """Return whether any two rows may be copies. Most continuous targets show at once that none are."""
    values = table.y.values.reshape(len(table.y), -1)[:, 0]
    return len(values.unique()) < len(values)
