"""Reading and checking the arguments of `Targets`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.arrays import as_masked, check_no_unit, has_mask
from laplacebnn.data.inputs import as_tensor, check_finite, column_names

MISSING_REMEDY = "Drop such rows, or mark them as missing with lb.Targets(y, weight=...), where their weight is 0."


def read_arguments(values: Any, options: dict[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the values as a tensor, and those of the options that say anything, each with the axes of the values."""
    tensor, masked = _read(values, "values")
    fields = {name: _read_field(value, name, tensor) for name, value in options.items() if value is not None}
    if "weight" in fields:
        refuse(~fields["weight"].isfinite(), "weight is NaN or infinite at {}. Give a missing target the weight 0.")
        refuse(fields["weight"] < 0, "weight is negative at {}. A weight counts how often a row was seen.")
    if masked is not None:
        fields["weight"] = fields.get("weight", 1) * (~masked).double()
    observed = fields["weight"] > 0 if "weight" in fields else None
    upper = fields.pop("upper", None)
    finite = tensor if upper is None else tensor.where(~(tensor.isneginf() & upper.isfinite()), 0)
    check_finite(torch.atleast_1d(_hidden(finite, observed)), "values", 0, column_names(values), MISSING_REMEDY)
    _check_conditions(fields, observed)

    if "sigma" in fields:
        sigma = fields["sigma"] = _hidden(fields["sigma"], observed)
        refuse(~sigma.isfinite(), "sigma is NaN or infinite at {}. Give it a value, or give that row the weight 0.")
        refuse(sigma < 0, "sigma is negative at {}. It is a standard deviation.")
    sides = [name for name in ("left_censored", "right_censored") if name in fields]
    flags: dict[str, Tensor] = {name: _checked_flags(_hidden(fields.pop(name), observed), name) for name in sides}
    if len(flags) == 2:
        refuse(
            flags["left_censored"] & flags["right_censored"],
            "left_censored and right_censored are both true at {}. A value can be a limit on one side only.",
        )
    if upper is not None:
        tensor, flags = _with_upper(tensor, upper if observed is None else upper.where(observed, tensor), flags)
    return tensor, fields | {name: is_limit for name, is_limit in flags.items() if is_limit.any()}


def _check_conditions(fields: dict[str, Tensor], observed: Tensor | None) -> None:
    """Check the trials and the exposure. Those of a missing value may be anything, and become 1."""
    for name in fields.keys() & {"trials", "exposure"}:
        if observed is not None:
            fields[name] = fields[name].where(observed, 1)
        refuse(~fields[name].isfinite(), f"{name} is NaN or infinite at {{}}. Give it a value, or drop that row.")
    if "trials" in fields:
        trials = fields["trials"]
        refuse((trials < 0) | (trials != trials.floor()), "trials is negative or fractional at {}. Give a count.")
    if "exposure" in fields:
        refuse(fields["exposure"] <= 0, "exposure is not above 0 at {}. Drop such rows. Do not pass its logarithm.")


def _with_upper(values: Tensor, upper: Tensor, flags: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the values, and the flags with the `width` of each interval. One with an infinite end becomes a limit."""
    is_missing = values.isnan()
    refuse(upper.isnan() & ~is_missing, "upper is NaN at {}. Give infinity for no limit, or a measured value itself.")
    # A float32 value stands for the float64 number that it was rounded from.
    is_measured = is_missing | (upper == values) | (upper.float() == values) & (values.dtype == torch.float32)
    refuse((upper < values) & ~is_measured, "upper is below the value at {}. The value is the lower end: swap them.")
    is_open = {"left_censored": values.isneginf() & ~is_measured, "right_censored": upper.isposinf() & ~is_measured}
    for name, flag in flags.items():
        refuse(flag & ~is_measured & ~is_open[name], f"{name} is true and upper gives an interval at {{}}. Keep one.")
    width = (upper - values).where(~(is_measured | is_open["left_censored"] | is_open["right_censored"]), 0)
    if is_open["left_censored"].any():
        values = values.where(~is_open["left_censored"], upper.to(values.dtype))
    return values, {name: own | flags.get(name, False) for name, own in is_open.items()} | {"width": width}


def row_labels(value: Any) -> Any:
    """Return the index of a pandas object, or None for anything else."""
    index = getattr(value, "index", None)
    return index if hasattr(index, "equals") else None


def common_index(arguments: dict[str, Any]) -> Any:
    """Return the index that all the pandas objects among the arguments share, or None if there are none."""
    indexes = [(name, index) for name, value in arguments.items() if (index := row_labels(value)) is not None]
    for name, index in indexes[1:]:
        first_name, first = indexes[0]
        if not index.equals(first):
            row = next((row for row, (a, b) in enumerate(zip(first, index)) if a != b), min(len(first), len(index)))
            raise ValueError(
                f"{name} and {first_name} have different indexes, first at row {row}. Rows are matched by position, "
                f"so align them first, as with {name}.reindex({first_name}.index)."
            )
    return indexes[0][1] if indexes else None


def _read(value: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """Return the value as a tensor, which may have no axes, and the mask of a masked array that hides any entry."""
    check_no_unit(value, name)
    value = as_masked(value)
    mask = torch.from_numpy(np.ma.getmaskarray(value).copy()) if has_mask(value) else None
    if isinstance(value, np.ma.MaskedArray):
        value = np.asarray(value.data)
    if isinstance(value, Tensor) and value.ndim == 0:
        return value.detach(), mask
    if np.isscalar(value) or getattr(value, "shape", None) == ():
        return as_tensor([value], name)[0], mask
    if getattr(value, "shape", (None,))[0] == 0:  # a shard may have no rows
        return torch.empty(value.shape), mask
    return as_tensor(value, name).detach(), mask


def _read_field(value: Any, name: str, values: Tensor) -> Tensor:
    """Return an option with the axes of `values`, as floats in which a masked entry is NaN."""
    field, masked = _read(value, name)
    if field.ndim == 0 and name.endswith("censored") and field.dtype != torch.bool:
        raise ValueError(f"{name} must be true or false for each row, and not the limit itself, as in y <= limit.")
    field = field.to(values.device, torch.float64)
    if masked is not None:
        field = field.masked_fill(masked.to(values.device), torch.nan)
    rows = values.shape[:1]
    if field.ndim == 0:
        return field.expand(rows).view(rows + (1,) * (values.ndim - 1))
    if field.shape[:1] == rows and field.shape[1:].numel() == 1:
        return field.reshape(rows + (1,) * (values.ndim - 1))
    if field.shape != values.shape:
        raise ValueError(
            f"{name} has shape {tuple(field.shape)}, which fits neither the rows nor the values of shape "
            f"{tuple(values.shape)}. Give one for each row, or one for each value."
        )
    return field


def _hidden(tensor: Tensor, observed: Tensor | None) -> Tensor:
    """Return the tensor with 0 in the place of any NaN or infinity that belongs only to targets of weight 0."""
    if observed is None or not tensor.is_floating_point():
        return tensor
    if observed.numel() > tensor.numel():
        observed = observed.flatten(1).any(1).view(tensor.shape)
    return tensor.where(observed | tensor.isfinite(), 0)


class RowError(ValueError):
    """A fault in a `row`, whose number goes into the braces of the `template`."""

    def __init__(self, template: str, row: int) -> None:
        super().__init__(template, row)
        self.template = template
        self.row = row

    def __str__(self) -> str:
        return self.template.format(f"row {self.row}")


def refuse(faults: Tensor, message: str) -> None:
    """Raise a `RowError` for the first row in which any of `faults` is true."""
    if faults.any():
        raise RowError(message, int(torch.atleast_1d(faults).nonzero()[0, 0]))


def _checked_flags(flags: Tensor, name: str) -> Tensor:
    refuse((flags != 0) & (flags != 1), f"{name} must be true or false, as in y <= limit, but at {{}} it is neither.")
    return flags.bool()
