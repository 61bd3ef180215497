"""A user's function of named parameters, as a module and as a network."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from laplacebnn.core.checks import nearby
from laplacebnn.core.errors import ignore_warning
from laplacebnn.core.torch_compat import own_parameters, set_parameter
from laplacebnn.data.inputs import Inputs, check_inputs, count_rows, map_inputs, take_rows, tensors_of
from laplacebnn.likelihoods.general.hessian_sqrt import IdentitySqrt
from laplacebnn.networks.columns import Frame, ways_to_read
from laplacebnn.networks.defaults import NETWORK, PARAMETRIC, Defaults
from laplacebnn.networks.differences import Differenced, central_differences
from laplacebnn.networks.network import Directions, Network, without_zero_parameters
from laplacebnn.networks.passes import AutogradPass

_NUMPY_REMEDY = "Write it with torch functions, such as torch.exp, or pass numpy=True."


class Formula(nn.Module):
    """`function(x, **parameters)`, as a module that holds the parameters."""

    def __init__(self, function: Callable[..., Any], parameters: Mapping[str, nn.Parameter], numpy: bool) -> None:
        super().__init__()
        # A partial is no submodule, and any name is allowed, even one such as "half" that a module has a method for.
        self._function = partial(function)
        self._numpy = numpy
        for name, value in parameters.items():
            set_parameter(self, name, value)

    @property
    def function(self) -> Callable[..., Any]:
        return self._function if self._function.args or self._function.keywords else self._function.func

    @property
    def uses_numpy(self) -> bool:
        return self._numpy

    def __repr__(self) -> str:
        return str(getattr(self._function.func, "__name__", type(self._function.func).__name__))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        # torch takes a name with a dot for that of a submodule which is missing.
        return super().load_state_dict(state_dict, strict and state_dict.keys() != own_parameters(self).keys(), assign)

    def shifted(self, shifts: Mapping[str, Any]) -> "Formula":
        """Return a formula with the same parameters, to some of which these `shifts` are added for the function."""
        function = self._function

        def with_shifts(x: Any, /, **parameters: Any) -> Any:
            return function(x, **(parameters | {name: parameters[name] + own for name, own in shifts.items()}))

        formula = copy.copy(self)
        vars(formula)["_function"] = partial(with_shifts)
        return formula

    def forward(self, x: Inputs, frame: Frame | None = None) -> Tensor:
        parameters = own_parameters(self)
        if self._numpy:
            flat = torch.cat([value.flatten() for value in parameters.values()])
            return Differenced.apply(flat, self.on_arrays(x, frame))
        output = self._function(frame.of(x) if frame else x, **parameters)
        if not isinstance(output, Tensor):
            raise TypeError(f"it returns a {type(output).__name__}, not a tensor")
        if output.is_complex():
            raise TypeError("it returns complex numbers. Return the real and imaginary parts as two columns")
        return output.double()

    def on_arrays(self, x: Inputs, frame: Frame | None) -> Callable[[ndarray], ndarray]:
        """Return the numpy function at `x`, as a function of one flat array of all its parameters."""
        if any(tensor.requires_grad for tensor in tensors_of(x)):
            raise ValueError("A numpy function has no gradient by x. Detach x, or write the function in torch.")
        inputs: Any = map_inputs(lambda tensor: tensor.cpu().numpy(), x)
        inputs = frame.of(inputs) if frame else inputs
        shapes = {name: tuple(value.shape) for name, value in own_parameters(self).items()}
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()]).tolist()
        layout = list(zip(shapes.items(), [0, *ends], ends))

        def call(flat: ndarray) -> ndarray:
            values = {name: flat[a:b].reshape(shape).copy() if shape else flat[a] for (name, shape), a, b in layout}
            with np.errstate(all="ignore"):  # a trial step may overflow, and is then rejected
                output = self._function(copy.deepcopy(inputs), **values)
            return np.asarray(output).astype(float, casting="same_kind")

        return call


def check_argument_names(function: Any, names: list[str]) -> None:
    """Refuse names that the function lacks, and arguments of the function that have no value."""
    if not callable(function):
        raise TypeError(f"function must be a function of x and the parameters, not a {type(function).__name__}.")
    label = getattr(function, "__name__", "The function")
    arguments = list(inspect.signature(function).parameters.values())
    by_name = [a for a in arguments[1:] if a.kind in (a.POSITIONAL_OR_KEYWORD, a.KEYWORD_ONLY)]
    takes_any = any(a.kind == a.VAR_KEYWORD for a in arguments)
    if not arguments or arguments[0].name in names:
        raise ValueError(f"{label} must take x as its first argument, before {', '.join(map(repr, names))}.")
    known = [argument.name for argument in by_name]
    if unknown := [name for name in names if name not in known and not (takes_any and isinstance(name, str))]:
        raise ValueError(f"{label} has no argument {', '.join(map(repr, unknown))}. After x it takes {known}.")
    if missing := [a.name for a in by_name if a.default is a.empty and a.name not in names]:
        raise ValueError(
            f"{label} needs {', '.join(map(repr, missing))}, which parameters lacks. Give each a start. Several "
            "inputs go together in the first argument, as columns or as a tuple."
        )


class FormulaNetwork(Network):
    """A `Formula` as a network. It has few weights and many rows, so its Jacobian is taken column by column.

    Attributes
    ----------
    row_shape : tuple of int or None
        The shape of a row of x in the fit, if x was one array. The function always gets that shape.
    casts_integers : bool
        Whether integers in x become floats. They do unless the function needs them, as indices.
    frame : tuple or None
        The fields of a `Frame`, if x was a data frame and the function takes its columns by name.
    """

    module: Formula
    has_few_weights = True
    row_shape: tuple[int, ...] | None = None
    casts_integers = True
    frame: tuple[Any, ...] | None = None
    _broadcasts = False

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
        if isinstance(x, Tensor) and self.row_shape is not None:
            if x.shape[1:].numel() != torch.Size(self.row_shape).numel():
                raise ValueError(f"x has shape {tuple(x.shape)}, but its rows had shape {self.row_shape} in the fit.")
            x = x.reshape(len(x), *self.row_shape)

        def convert(tensor: Tensor) -> Tensor:
            is_number = tensor.is_floating_point() or (self.casts_integers and tensor.dtype != torch.bool)
            return tensor.to(self.device, self.dtype if is_number else None, copy=True)

        return map_inputs(convert, x)

    def call(self, x: Inputs, **keywords: Tensor) -> Any:
        try:
            return self.module.forward(self._inputs(x), self._frame)
        except RuntimeError as error:
            if "Can't call numpy()" not in str(error):
                raise
            raise ValueError(f"{self.name} calls numpy on its parameters. {_NUMPY_REMEDY}") from error

    def run(self, x: Inputs) -> Tensor:
        return self._by_row(self.run_raw(x), count_rows(x))

    def _by_row(self, output: Tensor, rows: int) -> Tensor:
        if (len(output) if output.ndim else 1) != rows:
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
        if self._broadcasts and not create_graph and count_rows(x) > 1:
            output, jacobian = self._jacobian_by_broadcasting(weights, x)
        else:
            output, jacobian = self._jacobian_by_autograd(weights, x, create_graph)
        # Autograd multiplies 0 by infinity where the derivative is plain, as for (x / a) ** b at x = 0.
        if not math.isfinite(jacobian.detach().sum()) and output.isfinite().all():
            differenced = self._jacobian_by_differences(weights, map_inputs(Tensor.detach, x))[1]
            jacobian = jacobian.where(jacobian.isfinite(), differenced)
        return output, jacobian

    @torch.enable_grad()
    def _jacobian_by_broadcasting(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Tensor]:
        """Give each point its own copy of every parameter, so that one backward pass yields the whole Jacobian."""
        rows = count_rows(x)
        copies = [column.requires_grad_() for column in weights.detach().expand(rows, -1).unbind(1)]
        free = {parameter.name: own for parameter, own in zip(self.slices, copies)}
        inputs = self._frame.of(self._inputs(x)) if self._frame else self._inputs(x)
        output = self.module.function(inputs, **(own_parameters(self.module) | free)).double().view(rows, 1)
        columns = torch.autograd.grad(output.sum(), copies, materialize_grads=True)
        return output.detach(), torch.stack(columns, 1)[:, None]

    def _can_broadcast(self, weights: Tensor, x: Inputs, output: Tensor, jacobian: Tensor) -> bool:
        """Return whether broadcasting gives this output and Jacobian, as it does for a plain formula of scalars."""
        if self.rows_interact or len(weights) != len(self.slices) or count_rows(x) <= len(weights):
            return False
        try:
            found = self._jacobian_by_broadcasting(weights, x)
        except Exception:  # the function may refuse a vector in any way
            return False
        return all(
            a.shape == b.shape and torch.allclose(a, b, rtol=1e-9, atol=0, equal_nan=True)
            for a, b in zip(found, (output, jacobian))
        )

    def _jacobian_by_autograd(self, weights: Tensor, x: Inputs, create_graph: bool) -> tuple[Tensor, Tensor]:
        found = AutogradPass(partial(self, x=x), weights, create_graph)
        columns = torch.stack(list(found.columns()))
        return found.output, columns.view(len(weights), len(found.output), -1).permute(1, 2, 0)

    @torch.no_grad()
    def _jacobian_by_differences(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Tensor]:
        function = self._of_free_weights(weights, x)
        point = weights.detach().cpu().numpy()
        values = function(point)
        output = self._by_row(weights.new_tensor(values), count_rows(x))
        jacobian = torch.from_numpy(central_differences(function, point, values)).to(weights)
        return output, jacobian.view(len(output), -1, len(weights))

    def _of_free_weights(self, weights: Tensor, x: Inputs) -> Callable[[ndarray], ndarray]:
        """Return the output at `x` as a function of an array of the free weights."""
        if not self.module.uses_numpy:
            return lambda point: self(weights.new_tensor(point), x).cpu().numpy()
        with self.use_weights(torch.full_like(weights, torch.nan)):
            flat = torch.cat([value.flatten() for value in own_parameters(self.module).values()]).cpu().numpy()
            function = self.module.on_arrays(self._inputs(x), self._frame)
        free = np.isnan(flat)

        def of_free(point: ndarray) -> ndarray:
            flat[free] = point
            return function(flat)

        return of_free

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
        if not output.isfinite().all():
            row = int((~output.isfinite()).flatten(1).any(1).nonzero()[0])
            raise ValueError(f"{self.name} is NaN or infinite at its start, at row {row}. Change the start, or x.")
        self.rows_interact = self.rows_interact or self._rows_interact(weights, x)
        if self.rows_interact and not torch.equal(output, self(weights, x)):
            raise ValueError(f"{self.name} gives other values each time. Remove the randomness, or seed it.")
        if not self.module.uses_numpy:
            stride = 1 if self.rows_interact else max(1, count_rows(x) // 64)  # a few rows are enough
            x = take_rows(x, slice(None, None, stride))
            weights = without_zero_parameters(self, weights)
            with ignore_warning("Converting a tensor with requires_grad=True"):
                output, jacobian = self._jacobian_by_autograd(weights, x, create_graph=False)
            self._check_gradient(weights, x, jacobian.flatten(0, 1))
            self._broadcasts = self._can_broadcast(weights, x, output, jacobian)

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

    def _rows_interact(self, weights: Tensor, x: Inputs) -> bool:
        """Return whether a point's value depends on the other points or on their order, as in a convolution."""
        rows = count_rows(x)
        chosen = [row % rows for row in (2 * rows // 3, rows // 3, rows // 3, rows - 2, rows // 2)]
        weights = without_zero_parameters(self, weights)
        try:
            expected = self(weights, x)[chosen]
            found = self(weights, take_rows(x, chosen))
        except Exception:  # a solver may refuse unsorted times in any way
            return True
        return found.shape != expected.shape or not torch.allclose(found, expected, rtol=1e-10, atol=0)

    def _check_gradient(self, weights: Tensor, x: Inputs, found: Tensor) -> None:
        """Refuse a function that takes a parameter out of torch, by `math.exp` or `float`, and loses its gradient."""
        output, expected = self._jacobian_by_differences(weights, x)
        expected = expected.flatten(0, 1)
        # Each may be off on a few rows, at a kink, and by its rounding where a parameter hardly matters.
        tolerance = 1e-3 * expected.abs().amax(0) + (1e-8 * output.abs().max() / weights.abs()).nan_to_num(0, 0)
        wrong = ((found - expected).abs() > tolerance).sum(0)
        fails = wrong > ((expected.abs() > tolerance).sum(0) / 4).clamp(min=1)
        if names := [parameter.name for parameter in self.slices if fails[parameter.span].any()]:
            raise ValueError(
                f"{self.name} loses the gradient of {', '.join(map(repr, names))}, as math, numpy, scipy, float() and "
                f"torch.tensor() do. {_NUMPY_REMEDY}"
            )


def as_network(module: nn.Module, free: Mapping[str, Tensor | None] | None = None) -> Network:
    """Return a copy of the user's module as a network of the kind that suits it."""
    return (FormulaNetwork if isinstance(module, Formula) else Network)(module, free)
