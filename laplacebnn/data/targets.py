"""Targets with what is known about each: a weight, an error bar or a limit."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from laplacebnn.core.posterior import Immutable
from laplacebnn.data.inputs import as_tensor, check_finite, column_names

#: The optional fields of `Targets`, each with the value that says nothing.
DEFAULTS = {"weight": 1.0, "sigma": 0.0, "left_censored": False, "right_censored": False}
MISSING_REMEDY = "Drop such rows, or mark them as missing with lb.Targets(y, weight=...), where their weight is 0."


class Targets(Immutable):
    """Targets with weights, known errors or limits. They stand wherever `y` does.

    Each option is one value for all, one for each row, or one for each entry of `values`. Indexing selects rows.

    Parameters
    ----------
    values : tensor, array, series or data frame
        Where the weight is 0 a value may be NaN. Under the mask of a masked array the weight is 0.
    weight : optional
        A frequency: 2 counts as the row twice, and 0 as no row. It is not a precision, for which see `sigma`.
    sigma : optional
        A known standard deviation. The noise variance is sigma^2 + 1/beta.
    left_censored, right_censored : boolean, optional
        True where the true value is at most, or at least, the one given.

    Attributes
    ----------
    values, weight, sigma, left_censored, right_censored : Tensor or None
        The arguments as tensors. Each option has as many axes as `values`, and broadcasts against it.

    Examples
    --------
    >>> y = Targets([0.5, 1.2, 3.1], sigma=[0.2, 0.1, 0.3], left_censored=[True, False, False])
    """

    values: Tensor
    weight: Tensor | None
    sigma: Tensor | None
    left_censored: Tensor | None
    right_censored: Tensor | None
    #: False if every weight is known to be positive.
    _may_have_gaps = False
    #: A data frame's or series' labels of the rows, and its names of the columns.
    _index: Any = None
    _names: tuple[str, ...] | None = None

    def __init__(
        self,
        values: Any,
        *,
        weight: Any = None,
        sigma: Any = None,
        left_censored: Any = None,
        right_censored: Any = None,
    ) -> None:
        given = dict(zip(DEFAULTS, (weight, sigma, left_censored, right_censored)))
        self._index = common_index({"values": values, **given})
        self._names = variable_names(values)
        tensor, masked = _read(values, "values")
        fields = {name: None if value is None else _read_field(value, name, tensor) for name, value in given.items()}
        _check_weight(fields["weight"])
        if masked is not None:
            fields["weight"] = (~masked).double() if fields["weight"] is None else fields["weight"] * ~masked
        observed = None if fields["weight"] is None else fields["weight"] > 0
        check_finite(torch.atleast_1d(_hidden(tensor, observed)), "values", 0, column_names(values), MISSING_REMEDY)
        fields["sigma"] = _checked_sigma(fields["sigma"], observed)
        for name in ("left_censored", "right_censored"):
            fields[name] = _checked_flags(fields[name], name, observed)
        if fields["left_censored"] is not None and fields["right_censored"] is not None:
            _refuse(
                fields["left_censored"] & fields["right_censored"],
                "left_censored and right_censored are both true at {}. A value can be a limit on one side only.",
            )
        self._may_have_gaps = observed is not None and not observed.all()
        vars(self).update(fields, values=tensor)

    @property
    def shape(self) -> torch.Size:
        """The shape of `values`."""
        return self.values.shape

    @property
    def device(self) -> torch.device:
        """The device of `values`."""
        return self.values.device

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Targets":
        if isinstance(rows, tuple) and rows[1:] == (...,):  # as scikit-learn's splitters index
            rows = rows[0]
        if isinstance(rows, tuple):
            raise IndexError("Targets take one index, which selects rows.")
        if hasattr(rows, "to_numpy"):
            rows = np.array(rows)
        return mapped(lambda tensor: tensor[rows], self)

    def __repr__(self) -> str:
        known = "".join(f", {name}" for name in given_fields(self))
        return f"Targets(values of shape {tuple(self.shape)}{known})"


#: The targets of a batch. A plain tensor is the usual case, and takes the shortest paths.
Y: TypeAlias = Tensor | Targets


# Reading the user's arguments


def variable_names(values: Any) -> tuple[str, ...] | None:
    """Return a data frame's column names, or a series' name, or None if there are no names."""
    if isinstance(values, Targets):
        return values._names
    columns = column_names(values)
    if columns or isinstance(values, Tensor):
        return columns
    name = getattr(values, "name", None)
    return None if name in (None, "") else (str(name),)


def _row_labels(value: Any) -> Any:
    """Return the index of a pandas object, or None for anything else."""
    index = getattr(value, "index", None)
    return index if hasattr(index, "equals") else None


def common_index(arguments: dict[str, Any]) -> Any:
    """Return the index that all the pandas objects among the arguments share, or None if there are none."""
    indexes = [(name, index) for name, value in arguments.items() if (index := _row_labels(value)) is not None]
    for name, index in indexes[1:]:
        first_name, first = indexes[0]
        if not index.equals(first):
            row = next((row for row, (a, b) in enumerate(zip(first, index)) if a != b), min(len(first), len(index)))
            raise ValueError(
                f"{name} and {first_name} have different indexes, first at row {row}. Rows are matched by position, "
                f"so align them first, as with {name}.reindex({first_name}.index)."
            )
    return indexes[0][1] if indexes else None


def check_same_order(x: Any, y: Any) -> None:
    """Refuse inputs and `Targets` that have the same labels of their rows, in another order."""
    index = _row_labels(x)
    if index is None or not isinstance(y, Targets) or y._index is None or index.equals(y._index):
        return
    if len(index) == len(y._index) and index.isin(y._index).all():
        common_index({"x": x, "y": y._index.to_series()})


def _read(value: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """Return the value as a tensor, which may have no axes, and the mask of a masked array that hides any entry."""
    mask = torch.from_numpy(np.ma.getmaskarray(value).copy()) if np.ma.is_masked(value) else None
    if isinstance(value, np.ma.MaskedArray):
        value = value.data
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


def _refuse(faults: Tensor, message: str) -> None:
    """Raise a ValueError if any of `faults` is true. The first such row goes into the braces of `message`."""
    if faults.any():
        raise ValueError(message.format(f"row {int(torch.atleast_1d(faults).nonzero()[0, 0])}"))


def _check_weight(weight: Tensor | None) -> None:
    if weight is not None:
        _refuse(~weight.isfinite(), "weight is NaN or infinite at {}. Give a missing target the weight 0.")
        _refuse(weight < 0, "weight is negative at {}. A weight counts how often a row was seen.")


def _checked_sigma(sigma: Tensor | None, observed: Tensor | None) -> Tensor | None:
    if sigma is None:
        return None
    sigma = _hidden(sigma, observed)
    _refuse(~sigma.isfinite(), "sigma is NaN or infinite at {}. Give it a value, or give that row the weight 0.")
    _refuse(sigma < 0, "sigma is negative at {}. It is a standard deviation.")
    return sigma


def _checked_flags(flags: Tensor | None, name: str, observed: Tensor | None) -> Tensor | None:
    """Return the flags as booleans, or None if none is set."""
    if flags is None:
        return None
    flags = _hidden(flags, observed)
    _refuse((flags != 0) & (flags != 1), f"{name} must be true or false, as in y <= limit, but at {{}} it is neither.")
    return flags.bool() if flags.any() else None


def as_targets(y: Any) -> Y:
    """Convert the user's `y` to a detached tensor, or to `Targets` if anything more is known of it."""
    if isinstance(y, np.ma.MaskedArray) and np.ma.is_masked(y):
        y = Targets(y)
    if not isinstance(y, Targets):
        return as_tensor(y, "y").detach()
    values = as_tensor(y.values, "y")
    return y if given_fields(y) else values


# Working with targets that have been checked


def given_fields(targets: Targets) -> dict[str, Tensor]:
    """Return the options that are not None, by name."""
    return {name: field for name in DEFAULTS if (field := getattr(targets, name)) is not None}


def assemble(values: Tensor, fields: dict[str, Tensor], may_have_gaps: bool = True) -> Targets:
    """Return `Targets` of tensors that already have the right axes and values, without any check."""
    targets = object.__new__(Targets)
    vars(targets).update(dict.fromkeys(DEFAULTS) | fields, values=values)
    targets._may_have_gaps = may_have_gaps and "weight" in fields
    return targets


def mapped(function: Callable[[Tensor], Tensor], y: Any) -> Any:
    """Apply a function of the rows to a plain tensor, or to the values and to each option of `Targets`."""
    if isinstance(y, Tensor):
        return function(y)
    fields = {name: function(field) for name, field in given_fields(y).items()}
    return assemble(function(y.values), fields, y._may_have_gaps)


def entrywise(y: Any) -> Any:
    """Return the same targets with each option in the shape of the values, so that any reshaping can be mapped."""
    return mapped(lambda tensor: tensor.expand(y.shape), y)


def values_of(y: Y) -> Tensor:
    return y if isinstance(y, Tensor) else y.values


def weight_of(y: Y) -> Tensor:
    """Return the weight of each target, in the shape of the values."""
    if isinstance(y, Tensor) or y.weight is None:
        return values_of(y).new_ones((), dtype=torch.float64).expand(y.shape)
    return y.weight.expand(y.shape)


def row_weights(y: Y) -> Tensor:
    """Return how often each row counts, [n]: the largest of its targets' weights."""
    return weight_of(y).reshape(len(y), -1).amax(1)


def censored(y: Y) -> Tensor | None:
    """Return which values are limits, or None if none can be."""
    if isinstance(y, Tensor) or y.left_censored is None:
        return None if isinstance(y, Tensor) else y.right_censored
    return y.left_censored if y.right_censored is None else y.left_censored | y.right_censored


def is_measured(y: Y) -> Tensor:
    """Return which values are neither missing nor limits, in their own shape."""
    limits = censored(y)
    observed = weight_of(y) > 0
    return observed if limits is None else observed & ~limits


def unweighted(y: Any) -> Any:
    """Return the targets with the weight 1 wherever it is not 0, as a prediction scores them."""
    if isinstance(y, Tensor) or y.weight is None:
        return y
    return assemble(y.values, given_fields(y) | {"weight": y.weight.sign()}, y._may_have_gaps)


def with_weight(y: Y, weight: Tensor) -> Y:
    """Return the targets with this weight in the place of their own. One that is 1 throughout is left out."""
    fields = ({} if isinstance(y, Tensor) else given_fields(y)) | {"weight": weight}
    if (weight == 1).all():
        del fields["weight"]
    return assemble(values_of(y), fields, bool((weight == 0).any())) if fields else values_of(y)


def repeated(y: Any, count: int) -> Any:
    """Return `count` copies of the targets, one after another."""
    return mapped(lambda tensor: tensor.expand(count, *tensor.shape).flatten(0, 1), y)


def is_by_row(field: Tensor) -> bool:
    """Return whether an option has one entry for each row."""
    return field.numel() == len(field)


def needs_each_term(y: Targets) -> bool:
    """Return whether more is known of the targets than a weight for each row."""
    return any(name != "weight" or not is_by_row(field) for name, field in given_fields(y).items())


def at_most_once(y: Y) -> Y:
    """Return the targets with one copy of each: a weight above 1 becomes 1."""
    if isinstance(y, Tensor) or y.weight is None:
        return y
    return assemble(y.values, given_fields(y) | {"weight": y.weight.clamp(max=1)}, y._may_have_gaps)


def join(parts: Sequence[Y]) -> Y:
    """Concatenate targets along their rows. Any option that a part lacks is filled in."""
    values = torch.cat([values_of(part) for part in parts])
    given = [{} if isinstance(part, Tensor) else given_fields(part) for part in parts]
    fields = {}
    for name, default in DEFAULTS.items():
        present = [own[name] for own in given if name in own]
        if not present:
            continue
        row_shape = torch.broadcast_shapes(*(field.shape[1:] for field in present))
        filler = present[0].new_full((), default)
        pieces = [own.get(name, filler).expand(part.shape[:1] + row_shape) for own, part in zip(given, parts)]
        fields[name] = torch.cat(pieces)
    may_have_gaps = any(isinstance(part, Targets) and part._may_have_gaps for part in parts)
    return assemble(values, fields, may_have_gaps) if fields else values


def _collate(rows: list[Targets], *, collate_fn_map: Any = None) -> Y:
    return join([mapped(lambda tensor: tensor[None], row) for row in rows])


# This table is torch's documented way to let a `DataLoader` stack a new type.
default_collate_fn_map[Targets] = _collate
