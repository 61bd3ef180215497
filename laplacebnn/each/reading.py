"""Reading many curves a batch at a time, and setting aside those that cannot be fitted."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.arrays import as_masked, check_no_unit
from laplacebnn.data.inputs import Inputs, as_tensor, column_names, is_array, map_inputs, tensors_of
from laplacebnn.data.target_options import row_labels
from laplacebnn.data.targets import Targets, as_targets
from laplacebnn.likelihoods.general.reading import check_has_noise, read_targets
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.priors.product import as_product


class CurveData:
    """The user's (x, Y), which is converted only as it is read, and never changed.

    Attributes
    ----------
    count, points : int
        The number of curves, and of the points of each.
    labels : pandas.Index or None
        Those of the curves.
    """

    def __init__(self, data: Any) -> None:
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise TypeError(f"data must be (x, Y), or a Shard of that, not a {type(data).__name__}.")
        x, y = data
        check_no_unit(y, "Y")
        self.labels = y.row_labels if isinstance(y, Targets) else row_labels(y)
        y = y if isinstance(y, Targets) else as_masked(y)
        self._y = y if isinstance(y, Targets | Tensor | np.ndarray) else as_tensor(y, "Y")
        if len(self._y.shape) < 2 or not all(self._y.shape):
            raise ValueError(
                f"Y must be [curves, points], but its shape is {tuple(self._y.shape)}. One curve takes fit."
            )
        if isinstance(y, Targets) and y.link_names:
            raise ValueError(f"fit_each takes every point as independent, and no {y.link_names[0]}. Use lb.fit.")
        self.count: int = self._y.shape[0]
        self.points: int = self._y.shape[1]
        self._frame = None if column_names(x) is None else x
        if isinstance(x, Mapping):
            self._x: Inputs = {key: self._by_curve(own, f"x[{key!r}]") for key, own in x.items()}
        elif isinstance(x, tuple) and x and all(map(is_array, x)):
            self._x = tuple(self._by_curve(own, f"x[{index}]") for index, own in enumerate(x))
        else:
            self._x = self._by_curve(x, "x")

    def _by_curve(self, value: Any, name: str) -> Tensor:
        """Return an input as [curves, points, ...], with no copy of one that the curves share."""
        tensor = as_tensor(value, name).detach()
        if tensor.shape[:2] == (self.count, self.points) and self._frame is None:
            return tensor
        if len(tensor) == self.points:
            return tensor.expand(self.count, *tensor.shape)
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but Y has {self.count:,} curves of {self.points:,} points. Give "
            f"{name} as [points, ...] or [curves, points, ...], and Y one row for each curve, as by Y.reshape(-1, "
            f"{len(tensor)}) if its points are on its last axis."
        )

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if isinstance(self._y, np.ndarray) else self._y.device

    def read(self, curves: slice, device: torch.device) -> tuple[Inputs, Targets]:
        """Return inputs and targets [b, points, ...]. A NaN is a missing point, whose inputs become another point's."""
        y = as_targets(self._y[curves]).map(lambda tensor: tensor.detach().to(device))
        if y.values.is_floating_point() and (is_missing := y.values.isnan()).any():
            y = y.with_weight(y.entry_weights * ~is_missing)
        x = map_inputs(lambda tensor: _on_device(tensor[curves], device), self._x)
        if y.may_have_gaps:
            is_seen = y.entry_weights.reshape(*y.shape[:2], -1).any(2)
            x = map_inputs(lambda tensor: _filled(tensor, is_seen), x)
        return x, y.entrywise()

    def one(self, index: int, device: torch.device) -> tuple[Any, Targets]:
        """Return one curve's data, as `fit` takes it."""
        x, y = self.read(slice(index, index + 1), device)
        y = y.map(lambda tensor: tensor[0])
        inputs = map_inputs(lambda tensor: tensor[0], x)
        return inputs if self._frame is None else self._frame, y if y.weight is None else y.with_weight(y.weight)


def _on_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device) if tensor.stride(0) else tensor[0].to(device).expand(tensor.shape)


def _filled(x: Tensor, is_seen: Tensor) -> Tensor:
    """Return an input with that of each curve's first seen point in the place of a NaN at a point that is not seen."""
    if not x.is_floating_point() or x.sum().isfinite():
        return x
    first = x[torch.arange(len(x), device=x.device), is_seen.byte().argmax(1)]
    return x.where(x.isfinite() | is_seen.view(*is_seen.shape, *[1] * (x.ndim - 2)), first[:, None])


def are_finite(x: Inputs, y: Targets) -> Tensor:
    """Return whether all the inputs of each curve are finite, and all its targets that are not missing."""
    values = y.values.where(y.entry_weights > 0, 0) if y.may_have_gaps else y.values
    tensors = [own if own.stride(0) else own[:1] for own in (values, *tensors_of(x))]
    return torch.stack([(0 * own).flatten(1).sum(1).isfinite().expand(len(y)) for own in tensors]).all(0)


def are_constant(y: Targets) -> Tensor:
    """Return whether each curve's targets are equal at all the points that are not missing."""
    values = y.values.double()
    is_seen = y.entry_weights > 0
    highest, lowest = values.where(is_seen, -torch.inf).amax(1), values.where(is_seen, torch.inf).amin(1)
    return (highest <= lowest).reshape(len(y), -1).all(1)


def prepared(problem: Problem, y: Targets) -> Targets:
    """Return targets [b, points, ...] as the likelihood takes them, or raise the error that a fit would."""
    likelihood = problem.model.likelihood
    rows = read_targets(likelihood, y.map(lambda tensor: tensor.flatten(0, 1)), problem.example_output)
    check_has_noise(likelihood, rows)
    return rows.map(lambda tensor: tensor.unflatten(0, y.shape[:2]))


def are_possible(problem: Problem, y: Targets) -> list[bool]:
    """Return whether each curve's targets can be `prepared`, as a negative count cannot."""
    try:
        prepared(problem, y)
    except ValueError:
        half = len(y) // 2
        return are_possible(problem, y[:half]) + are_possible(problem, y[half:]) if half else [False]
    return [True] * len(y)


def read_starts(model: Model, start: Any, count: int) -> Tensor:
    """Return each curve's first weights [count, P]. An entry that is NaN or outside its range keeps the model's own."""
    if not isinstance(start, Mapping | None):
        raise TypeError(f'start must be a dict such as {{"height": Y.max(1)}}, not a {type(start).__name__}.')
    prior = as_product(model.weight_prior)
    if unknown := [name for name in start or () if name not in prior.names]:
        raise ValueError(
            f"start names {unknown[0]!r}, but the free parameters are {prior.names}. A constant that differs between "
            "the curves goes in x."
        )
    given = model.weights.expand(count, -1)
    if not start:
        return given
    weights = given.clone()
    for own, values in zip(prior.priors, model.by_name(weights).values()):
        if own.name not in start:
            continue
        value = start[own.name]
        found = as_tensor([value] if np.ndim(value) == 0 else value, f"start[{own.name!r}]").detach().to(weights)
        if found.shape not in (values.shape, own.shape or (1,)):
            raise ValueError(
                f"start[{own.name!r}] has shape {tuple(found.shape)}, but one for each curve is {tuple(values.shape)}."
            )
        is_inside = (own.low < found) & (found < own.high)
        if own.distribution is None:
            is_inside = found.isfinite() & (own.low <= found) & (found <= own.high)
        values.copy_(found.where(is_inside, values))
    return weights.where(prior.laplace.unconstrain(weights)[1][:, None], given)
