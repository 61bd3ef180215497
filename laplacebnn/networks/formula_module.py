"""A user's function of named parameters, as a module."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from laplacebnn.core.torch_compat import own_parameters, set_parameter
from laplacebnn.data.inputs import Inputs, map_inputs, tensors_of
from laplacebnn.networks.columns import Frame
from laplacebnn.networks.differences import Differenced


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

    def forward(self, x: Inputs, frame: Frame | None = None, free: dict[str, Tensor] | None = None) -> Tensor:
        parameters = own_parameters(self) | (free or {})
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
