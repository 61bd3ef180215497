"""A formula with named parameters, as a `Model`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from laplacebnn.core.arrays import check_no_unit
from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import check_choice
from laplacebnn.core.runtime import differentiable
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.model.model import Model
from laplacebnn.networks.formula_module import Formula, check_argument_names
from laplacebnn.priors.by_group import ByGroup
from laplacebnn.priors.named import Bounded, NamedPrior, check_prior_type, own_copy
from laplacebnn.priors.prior import Prior


@dataclass(frozen=True, eq=False)
class Parameter:
    """One parameter of a `curve`: a number, or a vector.

    Parameters
    ----------
    start : float or array
        Where the search starts.
    prior : torch.distributions.Distribution, optional
        Any continuous distribution, in the parameter's own units. One over single numbers applies to each entry of a
        vector. By default the prior is flat. torch rounds plain numbers to float32, so give a prior that is narrow for
        its distance from 0 as float64 tensors.
    bounds : (low, high), optional
        Either may be None. They cut the prior off. Two bounds make a flat prior a proper, uniform one.
    fixed : bool
        Hold the parameter at its start.
    by_group : "pooled" or "separate", optional
        Give each `group` of the `Targets` its own value. Pooled values are random effects: they are Gaussian about a
        mean, which has the prior and the bounds, with a spread that the evidence chooses. Separate values each have
        the prior and the bounds themselves, and `parameters` lists their average.

    Examples
    --------
    >>> rate = lb.Parameter(0.1, prior=torch.distributions.Normal(0.1, 0.05))
    >>> model = lb.curve(lambda t, rate: torch.exp(-rate * t), {"rate": rate})
    >>> model.weights.tolist()
    [0.1]
    """

    start: Any
    prior: Any = None
    bounds: tuple[Any, Any] | None = None
    fixed: bool = False
    by_group: str | None = None

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name != "by_group" or value}
        return f"Parameter({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def __post_init__(self) -> None:
        check_prior_type("a Parameter", self.prior)
        object.__setattr__(self, "prior", own_copy(self.prior))
        check_choice("fixed", self.fixed, (True, False, np.True_, np.False_))
        check_choice("by_group", self.by_group, ("pooled", "separate", None))
        if self.fixed and self.by_group:
            raise ValueError("A fixed parameter cannot vary by_group. Pass its value for each row as a column of x.")


@differentiable()
def curve(
    function: Callable[..., Any],
    parameters: Mapping[str, Any],
    likelihood: Likelihood | None = None,
    numpy: bool = False,
    *,
    correlated: bool = True,
) -> Model:
    """Return the model in which `function(x, **parameters)` gives the targets' means, or their likelihood's outputs.

    Nothing is standardised. The priors stay as given, and the evidence chooses the noise.

    Parameters
    ----------
    function : callable
        Its first argument is x, as float64 in the shape that the fit was given. A data frame's columns can be read
        by name, as `x["time"]`. The others are the parameters, by name. It returns one value, or one row of values,
        for each point.
    parameters : dict
        A `Parameter` for each name. A bare number or vector is a start, with a flat prior.
    likelihood : Likelihood, default Gaussian()
        Under `Poisson`, `NegativeBinomial` and `LogNormal` the function returns a logarithm.
    numpy : bool
        Whether the function takes and returns numpy arrays, and not tensors. It is then differentiated numerically.
    correlated : bool
        Whether the parameters that are pooled by group are correlated with each other.

    Returns
    -------
    Model
        Its weights are the entries of the parameters that are not fixed, in the order given.

    Examples
    --------
    >>> def decay(t, height, rate):
    ...     return height * torch.exp(-rate * t)
    >>> model = lb.curve(decay, {"height": 5.0, "rate": lb.Parameter(0.1, bounds=(0, None))})
    >>> t = np.linspace(0, 10, 40)
    >>> y = 4 * np.exp(-0.3 * t) + np.random.default_rng(0).normal(0, 0.02, 40)
    >>> round(lb.fit(model, (t, y)).parameters()["rate"]["estimate"], 1)
    0.3
    """
    if not isinstance(parameters, Mapping):
        raise TypeError(f'parameters must be a dict of starts by name, such as {{"rate": 0.1}}, not {parameters!r}.')
    check_argument_names(function, list(parameters))
    check_choice("correlated", correlated, (True, False))
    tensors = {}
    priors = {}
    pooled = []
    separate = {}
    for name, given in parameters.items():
        parameter = given if isinstance(given, Parameter) else Parameter(given)
        start = _as_numbers(parameter.start, f"The start of {name!r}")
        if not start.numel() or not start.isfinite().all():
            raise ValueError(f"The start of {name!r} must be finite numbers, but it is {parameter.start!r}.")
        if not parameter.fixed:
            priors[name] = _with_bounds(name, parameter, start.shape)
            start = NamedPrior(name, priors[name], start.shape, start.device).off_the_ends(start)
        if parameter.by_group == "pooled":
            pooled.append(name)
        elif parameter.by_group:
            _check_separate(NamedPrior(name, priors[name], start.shape, start.device), start)
            separate[name] = priors[name]
            priors[name] = None
        tensors[name] = nn.Parameter(start, requires_grad=not parameter.fixed)
    if not priors:
        raise ValueError("The curve has no parameter that is not fixed, so there is nothing to infer.")
    model = Model(Formula(function, tensors, numpy), likelihood, Prior(parameters=priors))
    if not (pooled or separate):
        return model
    return model.changed(by_group=ByGroup(tuple(pooled), separate, correlated)).replace(prior=model.prior)


def _check_separate(prior: NamedPrior, start: Tensor) -> None:
    if prior.on_simplex:
        raise ValueError(f"{prior.name!r} lies on a simplex, so it cannot be separate by group. Use its logits.")
    prior.check_rounding()
    prior.check_start(start)


def _as_numbers(value: Any, description: str) -> Tensor:
    check_no_unit(value, description)
    if isinstance(value, Tensor):
        return value.detach().to(torch.float64, copy=True)
    try:
        return torch.tensor(np.array(value).astype(float, casting="same_kind"), device=CPU)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{description} must be a number or a vector of them, but it is {value!r}.") from error


def _with_bounds(name: str, parameter: Parameter, shape: torch.Size) -> Any:
    """Return the parameter's prior, cut off at its bounds if it has any."""
    if parameter.bounds is None:
        return parameter.prior
    try:
        low, high = parameter.bounds
        low = _as_numbers(-math.inf if low is None else low, "A bound").cpu().expand(shape)
        high = _as_numbers(math.inf if high is None else high, "A bound").cpu().expand(shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"The bounds of {name!r} must be (low, high), each None, a number or one for each entry."
        ) from error
    if not (low < high).all():
        raise ValueError(f"The bounds of {name!r} must have low below high, but they are {parameter.bounds!r}.")
    return Bounded(parameter.prior, low.clone(), high.clone())
