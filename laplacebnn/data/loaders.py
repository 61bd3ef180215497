"""Reading the forms in which users pass data: (x, y) pairs, and loaders of tuples or dicts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from laplacebnn.data.batch import Batch
from laplacebnn.data.graphs import Graph, check_only_seeds_count, is_geometric, own_targets
from laplacebnn.data.inputs import as_inputs, count_rows, is_array, map_inputs
from laplacebnn.data.targets import as_targets, check_same_order


def is_xy_pair(source: Any) -> bool:
    """Return whether `source` is one (x, y) pair, as opposed to a loader or a list of two batches."""
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    second = source[1]
    if isinstance(second, Mapping) or is_geometric(second):
        return False
    second_is_batch = isinstance(second, tuple | list) and len(second) == 2 and is_array(second[1])
    return not second_is_batch


def is_empty(value: Any) -> bool:
    """Return whether an array, or every array in a nest of dicts, tuples and lists, has no rows."""
    if isinstance(value, Mapping):
        return all(map(is_empty, value.values()))
    if isinstance(value, tuple | list):
        return all(map(is_empty, value))
    return is_array(value) and value.shape[0] == 0


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Return the inputs and the targets of a loader's batch. The targets are None if it has none."""
    if isinstance(batch, Graph):
        return batch, None
    if isinstance(batch, Mapping):
        label_key = next((key for key in ("labels", "label") if key in batch), None)
        inputs = {key: value for key, value in batch.items() if key != label_key}
        return inputs, None if label_key is None else batch[label_key]
    if not isinstance(batch, tuple | list):
        return batch, None
    if len(batch) not in (1, 2):
        raise ValueError(f"A batch has {len(batch)} items. Yield (x, y), or ((x1, x2), y) for two inputs.")
    x = batch[0]
    y = batch[1] if len(batch) == 2 else None
    # torch's collation turns a tuple of inputs into a list.
    if isinstance(x, list) and all(isinstance(item, Tensor) for item in x):
        x = tuple(x)
    return x, y


def as_batch(loaded: Any) -> Batch:
    """Convert what a loader yielded to a `Batch` of detached tensors."""
    x, y = (loaded, own_targets(loaded)) if is_geometric(loaded) else split_batch(loaded)
    if y is None:
        raise ValueError(
            'The data has no targets. Pass (x, y), or a loader whose batches are (x, y) or dicts with a "labels" entry.'
        )
    check_same_order(x, y)
    batch = Batch(map_inputs(Tensor.detach, as_inputs(x)), as_targets(y))
    if isinstance(batch.x, Graph):
        graph = batch.x.with_tensors(batch.x, rows=len(batch.y))
        check_only_seeds_count(graph, batch.y.weight is not None)
        return batch._replace(x=graph)
    if count_rows(batch.x) != len(batch.y):
        raise ValueError(
            f"x has {count_rows(batch.x)} rows but y has {len(batch.y)}. Give them the same length, "
            "with one row per example."
        )
    return batch
