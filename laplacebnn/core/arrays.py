"""What an array may carry beside its numbers, and converting it would silently drop: a mask or a unit."""

from collections.abc import Iterator
from datetime import date, timedelta
from inspect import getattr_static
from typing import Any

import numpy as np
from torch import Tensor

#: These carry nothing beside their numbers. A subclass may.
_PLAIN_TYPES = (float, int, np.ndarray, Tensor)


def _own_attribute(value: Any, name: str) -> Any:
    """Return an attribute that is no method, and no column or label that a table merely offers as one."""
    if getattr_static(value, name, None) is None:
        return None
    found = getattr(value, name)
    return None if callable(found) else found


def as_masked(value: Any) -> Any:
    """Return an array that has a `mask` as numpy's masked array, and anything else as it is."""
    if isinstance(value, np.ma.MaskedArray) or type(value) in _PLAIN_TYPES:
        return value
    if hasattr(type(value), "get_mask"):  # torch's MaskedTensor, whose mask is true where a value is present
        return np.ma.array(value.get_data().detach().cpu().numpy(), mask=~value.get_mask().cpu().numpy())
    if hasattr(type(value), "colnames"):  # astropy's Table, each of whose columns has a mask of its own
        return np.ma.column_stack([np.ma.asarray(as_masked(column)) for column in value.itercols()])
    mask = _own_attribute(value, "mask")
    if mask is None:
        return value
    values = np.asarray(value.data if hasattr(type(value), "uncertainty") else value)  # NDData would warn
    return np.ma.array(values, mask=np.broadcast_to(np.asarray(mask, dtype=bool), values.shape))


def has_mask(value: Any) -> bool:
    """Return whether `value` is an array whose mask hides any entry."""
    masked = as_masked(value)
    return isinstance(masked, np.ma.MaskedArray) and bool(np.ma.is_masked(masked))


def _units(value: Any) -> Iterator[Any]:
    """Yield the unit of an array or a number, or those of the columns of a table or the items of a list."""
    if isinstance(value, list | tuple):
        # One item of each type is enough, but for quantities, of which some may have no dimension.
        for kind, item in {type(item): item for item in value}.items():
            is_quantity = hasattr(kind, "unit") or hasattr(kind, "units") or hasattr(item, "__dict__")
            for own in (own for own in value if type(own) is kind) if is_quantity else [item]:
                yield from _units(own)
        return
    if hasattr(type(value), "colnames"):
        yield from _units(list(value.itercols()))
    if isinstance(value, date | timedelta) or getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M"):
        return  # the unit of a date or a duration is only its resolution
    yield _own_attribute(value, "unit")
    yield _own_attribute(value, "units")
    if hasattr(type(value), "dims") and hasattr(type(value), "attrs"):  # xarray
        yield value.attrs.get("units")
        yield _own_attribute(value.data, "units")
    if hasattr(type(value), "dtypes") and hasattr(type(value), "iloc"):  # pandas, with pint's columns
        yield from (getattr(dtype, "units", None) for dtype in (value.dtypes if value.ndim == 2 else [value.dtype]))


def check_no_unit(value: Any, name: str) -> None:
    """Refuse a value that carries a unit. Results are plain numbers, so a later value in another unit would mislead."""
    for unit in () if type(value) in _PLAIN_TYPES else _units(value):
        if unit is not None and str(unit) not in ("", "1", "dimensionless"):
            raise ValueError(
                f"{name} carries the unit {unit}, which would be dropped. Pass plain numbers, in the same unit in "
                f'every call, as from astropy\'s .to_value("{unit}") or pint\'s .m_as("{unit}").'
            )
