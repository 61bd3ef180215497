"""Converting the data that users pass to the plots."""

from typing import Any

from numpy import ndarray
from torch import Tensor

from laplacebnn.data.inputs import as_tensor, check_finite, column_names


def to_numpy(values: Tensor) -> ndarray:
    """Return a tensor as a float64 array."""
    return values.detach().cpu().double().numpy()


def as_matrix(values: Any, name: str) -> Tensor:
    """Convert `values` to a finite, detached float64 tensor [N, columns] on the CPU. Errors call it `name`."""
    tensor = as_tensor(values, name).detach().cpu()
    check_finite(tensor, name, columns=column_names(values))
    return tensor.reshape(len(tensor), -1).double()


def unpack_xy(data: Any) -> tuple[Any, Any]:
    """Check that `data` is a pair, and return its x and y."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"data must be a pair (x, y), not {type(data).__name__}.")
    return data[0], data[1]
