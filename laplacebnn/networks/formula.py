"""A user's function of named parameters, as a network."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from laplacebnn.core.checks import nearby
from laplacebnn.core.errors import ignore_warning
from laplacebnn.core.memory import CACHE_NUMEL
from laplacebnn.core.random import redirected_if_random
from laplacebnn.core.torch_compat import own_parameters
from laplacebnn.data.inputs import Inputs, check_inputs, count_rows, map_inputs, take_rows
from laplacebnn.likelihoods.general.hessian_sqrt import IdentitySqrt
from laplacebnn.networks.columns import Frame, ways_to_read
from laplacebnn.networks.defaults import NETWORK, PARAMETRIC, Defaults
from laplacebnn.networks.differences import ArrayFunction, central_differences, one_by_one
from laplacebnn.networks.formula_module import Formula
from laplacebnn.networks.network import Directions, Network, without_zero_parameters
from laplacebnn.networks.passes import AutogradPass

_NUMPY_REMEDY = "Write it with torch functions, such as torch.exp, or pass numpy=True."


class FormulaNetwork(Network):
    """A `Formula` as a network. It has few weights and many rows, so its Jacobian is taken column by column.

    Attributes
    ----------
    row_shape : tuple of int or None
        The shape of a row of x in the fit, if x was one array. The function always gets that shape.
    casts_integers : bool
        Whether integers in x become floats. They do unless the function needs them, as indices.
    broadcasts : bool
        Whether each point can be given values of its own for the parameters, as in a plain formula of scalars.
    frame : tuple or None
        The fields of a `Frame`, if x was a data frame and the function takes its columns by name.
    """

    module: Formula
    has_few_weights = True
    row_shape: tuple[int, ...] | None = None
    casts_integers = True
    frame: tuple[Any, ...] | None = None
    broadcasts = False

    @property
    def name(self) -> str:
        return repr(self.module)

    @property
    def description(self) -> str:
        return f"the curve {self.name}"

    @property
    def uses_numpy(self) -> bool:  # type: ignore[override]
        return self.module.uses_numpy

    def defaults(self, all_named: bool, any_flat: bool) -> Defaults:
        return PARAMETRIC._replace(takes_other_optimizers=False) if all_named else NETWORK

    def check_kind_of_inputs(self, x: Inputs) -> None:
        """Accept any inputs. A formula's rows may affect each other without being a graph."""

    def trial_weights(self, weights: Tensor) -> Tensor:
        return nearby(weights)

    def with_constants(self, values: dict[str, Tensor], weights: Tensor) -> dict[str, Tensor]:
        count = len(next(iter(values.values())))
        with self.use_weights(weights):
            everything = dict(own_parameters(self.module))
        return {name: values.get(name, own.expand(count, *own.shape)) for name, own in everything.items()}

    def shifted(self, shifts: Mapping[str, Any]) -> "FormulaNetwork":
        """Return the network of `Formula.shifted`."""
        network = copy.copy(self)
        network.module = self.module.shifted(shifts)
        return network

    @property
    def _frame(self) -> Frame | None:
        return Frame(*self.frame) if self.frame else None

    def _inputs(self, x: Inputs) -> Inputs:
        """Return a copy of `x` as the function takes it. It may then work in place."""
        if isinstance(x, Tensor) and self.row_shape not in (None, x.shape[1:]):
            assert self.row_shape is not None
            if x.shape[1:].numel() != torch.Size(self.row_shape).numel():
                raise ValueError(f"x has shape {tuple(x.shape)}, but its rows had shape {self.row_shape} in the fit.")
            x = x.reshape(len(x), *self.row_shape)

        def convert(tensor: Tensor) -> Tensor:
            is_number = tensor.is_floating_point() or (self.casts_integers and tensor.dtype != torch.bool)
            return tensor.to(self.device, self.dtype if is_number else None, copy=True)

        return map_inputs(convert, x)

    def call(self, x: Inputs, /, **keywords: Tensor) -> Any:
        return self._explained(self.module.forward, self._inputs(x), self._frame, keywords)

    def _explained(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except RuntimeError as error:
            if "Can't call numpy()" not in str(error):
                raise
            raise ValueError(f"{self.name} calls numpy on its parameters. {_NUMPY_REMEDY}") from error

    def __call__(self, weights: Tensor, x: Inputs) -> Tensor:
        # The function takes the parameters as arguments, so they need not be put into the module.
        weights = weights.to(self.dtype)
        if not any(own.value.ndim for own in self.slices):
            free = dict(zip((own.name for own in self.slices), weights.unbind()))
        else:
            free = {own.name: own.expand(piece) for own, piece in zip(self.slices, self.split(weights))}
        with redirected_if_random(self.module, self.module):
            output = self.call(x, **free)
        return self._by_row(output.movedim(self.class_dim, -1) if output.ndim > 2 else output, count_rows(x))

    def run(self, x: Inputs) -> Tensor:
        return self._by_row(self.run_raw(x), count_rows(x))

    def _by_row(self, output: Tensor, rows: int) -> Tensor:
        if (output.shape[0] if output.ndim else 1) != rows:
            raise ValueError(
                f"{self.name} returned shape {tuple(output.shape)} for {rows:,} points, but it must return one value, "
                "or one row of values, for each point."
            )
        return output.reshape(rows, 1) if output.ndim < 2 else output

    def jacobian(
        self, weights: Tensor, x: Inputs, directions: Directions, create_graph: bool = False, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the Jacobian of all the rows, whatever `rows` are, since a part would cost as much."""
        output, jacobian = self._plain_jacobian(weights, x, create_graph)
        chosen = directions(output.detach())
        return output, jacobian if isinstance(chosen, IdentitySqrt) else chosen.dense() @ jacobian

    def mended(self, gradients: Tensor, weights: Tensor, x: Inputs, cotangents: Tensor) -> Tensor:
        if not gradients.sum().isfinite():
            for row in (cotangents.flatten(1).isfinite().all(1) & ~gradients.isfinite().all(1)).nonzero()[:, 0]:
                gradients[row] = cotangents[row].flatten() @ self._plain_jacobian(weights[row], x)[1].flatten(0, 1)
        return gradients

    def _plain_jacobian(self, weights: Tensor, x: Inputs, create_graph: bool = False) -> tuple[Tensor, Tensor]:
        """Return the output [n, ...] and its Jacobian [n, C, P]."""
        if self.module.uses_numpy:
            return self._jacobian_by_differences(weights, x)
        output, jacobian = self._jacobian_in_torch(weights, x, create_graph)
        # Autograd multiplies 0 by infinity where the derivative is plain, as for (x / a) ** b at x = 0.
        if not math.isfinite(jacobian.detach().sum()) and output.isfinite().all():
            differenced = self._jacobian_by_differences(weights, map_inputs(Tensor.detach, x))[1]
            jacobian = jacobian.where(jacobian.isfinite(), differenced)
        return output, jacobian

    def at_rows(self, values: Sequence[Any], x: Inputs) -> Any:
        """Return the output [n] of a formula that `broadcasts`, given each free parameter's `values` [n] by point.

        A numpy function takes and returns arrays.
        """
        inputs: Any = self._inputs(x)
        parameters = own_parameters(self.module)
        free = {parameter.name: own for parameter, own in zip(self.slices, values)}
        if not self.uses_numpy:
            inputs = self._frame.of(inputs) if self._frame else inputs
            output = self._explained(self.module.function, inputs, **(parameters | free))
            is_ready = output.dtype == torch.float64 and output.shape == values[0].shape
            return output if is_ready else output.double().view_as(values[0])
        inputs = map_inputs(lambda tensor: tensor.cpu().numpy(), inputs)
        fixed = {name: own.numpy(force=True).copy()[()] for name, own in parameters.items() if name not in free}
        with np.errstate(all="ignore"):
            output = self.module.function(self._frame.of(inputs) if self._frame else inputs, **fixed, **free)
        return np.require(np.asarray(output).astype(float, casting="same_kind", copy=False), requirements="W").ravel()

    def linearise_rows(self, values: Sequence[Tensor], x: Inputs) -> Tensor:
        """Return [P + 1, n]: the derivative of `at_rows` by each of the `values`, and then its output.

        One backward pass gives them all.
        """
        with torch.enable_grad():
            copies = [own.requires_grad_() for own in values]
            output = self.at_rows(copies, x)
            total = output.sum() if output.requires_grad else 0 * copies[0].sum()
            return torch.stack([*torch.autograd.grad(total, copies, materialize_grads=True), output.detach()])

    def by_point(self, weights: ndarray, points: int) -> list[Any]:
        """Return the `values` for curves with these weights [b, P], each on so many points, one curve after another."""
        if self.uses_numpy:
            return list(weights.T.repeat(points, 1))
        if self.device.type == "cpu":
            return list(map(torch.from_numpy, weights.T.repeat(points, 1)))
        return list(torch.from_numpy(weights.T).to(self.device).repeat_interleave(points, 1))

    def _can_broadcast(self, weights: Tensor, x: Inputs, output: ndarray) -> bool:
        """Return whether alternate points can have these weights, at which `output` [n, ...] is known, and others."""
        rows = len(output)
        if self.rows_interact or len(weights) != len(self.slices) or rows <= len(weights) or output.size != rows:
            return False
        others = 1.001 * weights
        turns = np.arange(rows) % 2
        try:
            expected = np.where(turns, _array(self(others, x)).ravel(), output.ravel())
            found = _array(self.at_rows(self.by_point(np.array([_array(weights), _array(others)])[turns], 1), x))
        except Exception:  # the function may refuse a vector in any way
            return False
        return bool(np.isfinite(expected).all()) and _are_close(found, expected, 1e-9)

    def _jacobian_in_torch(self, weights: Tensor, x: Inputs, create_graph: bool) -> tuple[Tensor, Tensor]:
        if self.broadcasts and not create_graph and count_rows(x) > 1:
            columns = self.linearise_rows(weights.detach().expand(count_rows(x), -1).unbind(1), x).T
            return columns[:, -1:], columns[:, None, :-1]
        found = AutogradPass(partial(self, x=x), weights, create_graph)
        columns = torch.stack(list(found.columns()))
        return found.output, columns.view(len(weights), len(found.output), -1).permute(1, 2, 0)

    @torch.no_grad()
    def _jacobian_by_differences(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Tensor]:
        output = self(weights, x)
        point = weights.numpy(force=True)[None]
        slopes = central_differences(self._of_free_weights(weights, x), point, output.numpy(force=True).reshape(1, -1))
        return output, torch.from_numpy(slopes[0]).to(weights).T.reshape(len(output), -1, len(weights))

    def _of_free_weights(self, weights: Tensor, x: Inputs) -> ArrayFunction:
        """Return the output at `x` as a function of arrays of the free weights."""
        rows = count_rows(x)

        def all_at_once(points: ndarray, _: ndarray) -> ndarray:
            copies = map_inputs(lambda tensor: torch.cat([tensor] * len(points)), x)
            return _array(self.at_rows(self.by_point(points, rows), copies)).reshape(-1, rows)

        if self.broadcasts and 1 < rows < CACHE_NUMEL // (8 * len(weights)):
            return all_at_once
        if not self.module.uses_numpy:
            return one_by_one(lambda point: self(weights.new_tensor(point), x).cpu().numpy())
        with self.use_weights(torch.full_like(weights, torch.nan)):
            flat = torch.cat([value.flatten() for value in own_parameters(self.module).values()]).cpu().numpy()
            function = self.module.on_arrays(self._inputs(x), self._frame)
        free = np.isnan(flat)

        def of_free(point: ndarray) -> ndarray:
            flat[free] = point
            return function(flat)

        return one_by_one(of_free)

    # Learning about the function from the data

    def for_inputs(self, weights: Tensor, x: Inputs, columns: tuple[str, ...] | None = None) -> "FormulaNetwork":
        """Try the function on the training inputs, refuse it if it is faulty, and return a network that suits it."""
        network = copy.copy(self)
        network.learn_from(weights, check_inputs(x, 0, columns), columns)
        return network

    def learn_from(self, weights: Tensor, x: Inputs, columns: tuple[str, ...] | None = None) -> None:
        """Find how to call the function and how to differentiate it, in place."""
        if self.row_shape is None and isinstance(x, Tensor):
            self.row_shape = tuple(x.shape[1:])
        x, output = self._first_run(weights, x, columns)
        values = _array(output)
        if not (is_finite := np.isfinite(values)).all():
            row = is_finite.reshape(len(values), -1).all(1).argmin()
            raise ValueError(f"{self.name} is NaN or infinite at its start, at row {row}. Change the start, or x.")
        trial = weights if weights.all() else without_zero_parameters(self, weights)
        if trial is not weights:
            values = _array(self(trial, x))
        self.rows_interact = self.rows_interact or self._rows_interact(trial, x, values)
        if self.rows_interact and not torch.equal(output, self(weights, x)):
            raise ValueError(f"{self.name} gives other values each time. Remove the randomness, or seed it.")
        if not self.rows_interact and (stride := len(values) // 64) > 1:  # a few rows are enough
            x = take_rows(x, slice(None, None, stride))
            values = values[::stride]
        self.broadcasts = self._can_broadcast(trial, x, values)
        if not self.module.uses_numpy:
            self._check_gradient(trial, x, values.ravel())

    def _first_run(self, weights: Tensor, x: Inputs, columns: tuple[str, ...] | None) -> tuple[Inputs, Tensor]:
        """Find a way to call the function, and return the rows that it ran on and its output."""
        ways: list[tuple[bool, Any]] = [(True, self.frame), (False, self.frame)]
        if columns and not self.frame and isinstance(x, Tensor):
            ways += [(True, tuple(frame)) for frame in ways_to_read(columns, x, self.uses_numpy)]
        failures = []
        # Of very many rows a part will do, if the function can run on a part.
        for rows in dict.fromkeys([min(2**16, count_rows(x)), count_rows(x)]):
            for self.casts_integers, self.frame in ways:
                try:
                    part = take_rows(x, slice(rows))
                    # torch tries to read a column's name as a sequence of indices, before it fails.
                    with ignore_warning("Using a non-tuple sequence"):
                        return part, self(weights, part)
                except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
                    failures.append(error)
        remedy = "With numpy=True it gets numpy arrays." if self.module.uses_numpy else _NUMPY_REMEDY
        remedy = remedy if isinstance(failures[0], TypeError) else ""
        if len(ways) > 2:
            remedy = f"Given the columns {list(columns or ())} by name, it failed too: {failures[2]!r}. {remedy}"
        raise ValueError(f"{self.name} failed at its start: {failures[0]}. {remedy}".strip()) from failures[0]

    def _rows_interact(self, weights: Tensor, x: Inputs, output: ndarray) -> bool:
        """Return whether a point's value depends on the other points or on their order, as in a convolution."""
        rows = len(output)
        chosen = [row % rows for row in (2 * rows // 3, rows // 3, rows // 3, rows - 2, rows // 2)]
        try:
            found = _array(self(weights, take_rows(x, chosen)))
        except Exception:  # a solver may refuse unsorted times in any way
            return True
        return not _are_close(found, output[chosen], 1e-10)

    @np.errstate(all="ignore")
    def _check_gradient(self, weights: Tensor, x: Inputs, output: ndarray) -> None:
        """Refuse a function that takes a parameter out of torch, by `math.exp` or `float`, and loses its gradient."""
        with ignore_warning("Converting a tensor with requires_grad=True"):
            found = _array(self._jacobian_in_torch(weights, x, create_graph=False)[1]).reshape(len(output), -1)
        point = _array(weights)
        with torch.no_grad():
            expected = central_differences(self._of_free_weights(weights, x), point[None], output[None])[0].T
        # Each may be off on a few rows, at a kink, and by its rounding where a parameter hardly matters.
        tolerance = 1e-3 * abs(expected).max(0) + np.where(point != 0, 1e-8 * abs(output).max() / abs(point), 0)
        wrong = (abs(found - expected) > tolerance).sum(0)
        fails = wrong > np.maximum((abs(expected) > tolerance).sum(0) / 4, 1)
        if names := [parameter.name for parameter in self.slices if fails[parameter.span].any()]:
            raise ValueError(
                f"{self.name} loses the gradient of {', '.join(map(repr, names))}, as math, numpy, scipy, float() and "
                f"torch.tensor() do. {_NUMPY_REMEDY}"
            )


def _array(values: Any) -> ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else values


def _are_close(found: ndarray, expected: ndarray, share: float) -> bool:
    if found.shape != expected.shape:
        return False
    with np.errstate(all="ignore"):
        return bool(((found == expected) | (abs(found - expected) <= share * abs(expected))).all())


def as_network(module: nn.Module, free: Mapping[str, Tensor | None] | None = None) -> Network:
    """Return a copy of the user's module as a network of the kind that suits it."""
    return (FormulaNetwork if isinstance(module, Formula) else Network)(module, free)
