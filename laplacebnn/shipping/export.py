"""The entry point, and what can be exported."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from laplacebnn.core.checks import differ, fixed_noise
from laplacebnn.core.devices import on_cpu
from laplacebnn.core.errors import collect_warnings
from laplacebnn.core.runtime import differentiable
from laplacebnn.data.inputs import Inputs, map_inputs, take_rows
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.networks.formula import FormulaNetwork
from laplacebnn.networks.perceptron import Perceptron
from laplacebnn.prediction.input_batches import InputBatches
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.questions.mixing import MixedPosterior
from laplacebnn.shipping.own_body import with_own_body
from laplacebnn.shipping.tracing import as_example, assembled, branches, for_any_rows

WHAT_WORKS = (
    'export takes a Laplace fit of the last layer of any module (restrict("last_layer")), or of all layers of a '
    "perceptron such as lb.mlp, a mixture of those, or a fitted estimator."
)
#: The rows on which each export is compared with the prediction that it stands for.
PROBES = 8
#: A trace may hold a backward pass for each output.
MOST_TRACED_OUTPUTS = 64
_UNLESS = "which is allowed only if it ends in its nn.Linear, with Gaussian noise or classes"


def export(fitted: Any, *, example: Any = None) -> nn.Module:
    """Return a plain module that predicts as `fitted` does, with every calibration, and needs only torch.

    It passes `torch.export` and `torch.onnx.export` with a free number of rows.

    Parameters
    ----------
    fitted : posterior or estimator
        A Laplace fit of the last layer of any module or of all layers of a perceptron, a `mix` of those, or a fitted
        `BayesianMLPRegressor` or `BayesianMLPClassifier`.
    example : array [n, ...], or a tuple or dict of them, optional
        A few rows on which to trace and check the module, for a network that cannot run on arbitrary numbers.

    Returns
    -------
    torch.nn.Module
        `module(x)` is the predictive's `(mean, std)`, or for classes its `probs`. That of an estimator takes
        `standardise(X)`, and its results have the shapes of `predictive(X)`'s.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, 2 * x + 0.1 * torch.sin(50 * x)))
    >>> mean, std = lb.export(post)(x)
    >>> torch.allclose(std, post.predictive(x).std)
    True
    """
    with differentiable(), torch.no_grad(), collect_warnings():
        if hasattr(fitted, "on_standardised"):
            return _of_estimator(fitted)
        if isinstance(fitted, MixedPosterior):
            return _of_mixture(fitted, example)
        return _of_posterior(fitted, example)


def _refusal(cause: str) -> ValueError:
    return ValueError(f"{cause}. {WHAT_WORKS} Anything else can be shipped by lb.save, and predicts after lb.load.")


def _answers(predictive: Predictive) -> list[Tensor]:
    return [predictive.probs] if predictive.likelihood.is_classification else [predictive.mean, predictive.std]


def _agrees(module: nn.Module, probes: Inputs, expected: list[Tensor]) -> bool:
    """Return whether the module gives the `expected` answers, on the probes and on one of them alone."""
    for rows in (slice(None), slice(-1, None)):
        result = module(take_rows(probes, rows))
        for found, wanted in zip([result] if isinstance(result, Tensor) else result, expected, strict=True):
            is_finite = wanted[rows].isfinite()
            if found.shape != is_finite.shape or differ(wanted[rows].where(is_finite, 0), found.where(is_finite, 0)):
                return False
    return True


def _traced(function: Callable[[Inputs], list[Tensor]], probes: Inputs, expected: list[Tensor]) -> nn.Module:
    def forward(x: Any, rows: nn.Module) -> Any:
        x = as_example(x, probes)
        results = rows(*(x.values() if isinstance(x, dict) else x if isinstance(x, tuple) else [x]))
        return results[0] if len(expected) == 1 else (results[0], results[1])

    try:
        module = assembled(forward, {"rows": for_any_rows(function, probes)})
    except RuntimeError as error:
        raise _refusal(f"This prediction cannot be traced ({str(error).splitlines()[0]})") from error
    if not _agrees(module, probes, expected):
        raise _refusal("This prediction takes steps that depend on the values of x, which a module cannot repeat")
    return module


@on_cpu()
def _of_estimator(estimator: Any) -> nn.Module:
    probes = estimator.probe_rows(PROBES)
    # A pickled estimator has none of its training rows.
    estimator = pickle.loads(pickle.dumps(estimator))
    return _traced(estimator.on_standardised, probes, estimator.on_standardised(probes))


def _of_mixture(mixture: MixedPosterior, example: Any) -> nn.Module:
    members, weights = zip(*(pair for pair in zip(mixture.members, mixture.weights) if pair[1] > 0))

    def average(values: Any) -> Any:
        first, *others = (weight * own for weight, own in zip(weights, values))
        return sum(others, first)

    def forward(x: Any, **parts: nn.Module) -> Any:
        results = [part(x) for part in parts.values()]
        if mixture.model.likelihood.is_classification:
            return average(results)
        mean = average(own[0] for own in results)
        return mean, average(own[1].square() + (own[0] - mean).square() for own in results).sqrt()

    return assembled(forward, {f"member{index}": export(own, example=example) for index, own in enumerate(members)})


def _of_posterior(posterior: Any, example: Any) -> nn.Module:
    _check_kind(posterior)
    model = posterior.model
    quadratic = posterior.quadratic
    curvature = quadratic.curvature.without_rows(len(model.betas))
    if curvature is not quadratic.curvature:
        posterior = LaplacePosterior(replace(quadratic, curvature=curvature), posterior.method, posterior.info)
    probes, expected = _probes(posterior, example)
    network = curvature.jacobians.network
    has_one_layer = len(curvature.jacobians.layers) == 1 and not curvature.jacobians.other_parameters
    is_perceptron = Perceptron.of(network, quadratic.model.weights, probes) is not None
    if not (has_one_layer or is_perceptron):
        raise _refusal(f"This fit covers more than the last layer of {network.description}, which is no perceptron")
    module = with_own_body(posterior, probes)
    if module is not None and _agrees(module, probes, expected):
        return module
    # A trace would keep one branch, and say nothing.
    if network.runs_user_code and branches(partial(network, quadratic.model.weights), probes):
        raise _refusal(f"The forward pass of {network.description} branches on the values of x, {_UNLESS}")
    if not is_perceptron and expected[0][0].numel() > MOST_TRACED_OUTPUTS:
        raise _refusal(f"A row of {network.description} has over {MOST_TRACED_OUTPUTS} outputs, {_UNLESS}")
    return _traced(lambda x: _answers(posterior.predictive(x, progress=False)), probes, expected)


def _check_kind(posterior: Any) -> None:
    if not isinstance(posterior, LaplacePosterior):
        raise TypeError(f"A {type(posterior).__name__} cannot be exported. {WHAT_WORKS}")
    network = posterior.model.function
    if isinstance(network, FormulaNetwork):
        raise _refusal("A curve's formula is Python code")
    if posterior.has_dependent_rows or network.rows_interact:
        raise _refusal("This fit's rows depend on each other")


def _probes(posterior: LaplacePosterior, example: Any) -> tuple[Inputs, list[Tensor]]:
    """Return some rows as the network takes them, and their answers."""
    model = posterior.model
    if example is not None:
        probes = next(InputBatches(model, example, False).batches(1))
        probes = take_rows(probes, slice(PROBES))
        return probes, _answers(posterior.predictive(probes, progress=False))

    def arbitrary(empty: Tensor) -> Tensor:
        # An integer 1 serves as a token, an index and a mask.
        ones = empty.new_ones(PROBES, *empty.shape[1:], device=model.device)
        return fixed_noise(ones, *ones.shape) if ones.is_floating_point() else ones

    try:
        probes = map_inputs(arbitrary, model.example)
        return probes, _answers(posterior.predictive(probes, progress=False))
    except (ValueError, RuntimeError, IndexError, TypeError) as error:
        raise ValueError("The network does not run on arbitrary numbers. Pass a few rows of x as example=.") from error
