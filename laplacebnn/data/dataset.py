"""Rows of data in batches, and the one function that sums over them."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from laplacebnn.core.errors import warn
from laplacebnn.core.runtime import progress_bar
from laplacebnn.data.batch import Batch, join, row_shapes
from laplacebnn.data.inputs import (
    as_inputs,
    as_tensor,
    byte_size,
    column_names,
    count_rows,
    is_array,
    map_inputs,
    row_size,
)

HELD_BYTES = 64 * 2**20
LABEL_KEYS = ("labels", "label")


class NoRowsError(ValueError):
    """The data is empty, as only a shard may be."""


def as_loader(source: Any) -> Any:
    """A `Dataset` yields single rows, which would pass for batches."""
    single_rows = isinstance(source, Dataset) and not isinstance(source, IterableDataset)
    return DataLoader(source, batch_size=256) if single_rows else source


def split_batch(batch: Any) -> tuple[Any, Any]:
    """The inputs and targets of a loader's batch. The targets are None where it has none."""
    if isinstance(batch, Mapping):
        key = next((key for key in LABEL_KEYS if key in batch), None)
        return {name: value for name, value in batch.items() if name != key}, key and batch[key]
    if not isinstance(batch, tuple | list):
        return batch, None
    if len(batch) not in (1, 2):
        raise ValueError(f"A batch has {len(batch)} items. Yield (x, y), or ((x1, x2), y) for two inputs.")
    x = batch[0]
    # torch's collation turns a tuple of inputs into a list.
    several = isinstance(x, list) and all(isinstance(item, Tensor) for item in x)
    return tuple(x) if several else x, batch[1] if len(batch) == 2 else None


def _is_pair(data: Any) -> bool:
    """Whether this is (x, y), and not a list of two batches."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    y = data[1]
    return not (isinstance(y, Mapping) or (isinstance(y, tuple | list) and len(y) == 2 and is_array(y[1])))


def _is_empty(value: Any) -> bool:
    if isinstance(value, Mapping | tuple | list):
        return all(map(_is_empty, value.values() if isinstance(value, Mapping) else value))
    return tuple(getattr(value, "shape", ()))[:1] == (0,)


def _as_batch(raw: Any) -> Batch:
    x, y = split_batch(raw)
    if y is None:
        raise ValueError(
            'The data has no targets. Pass (x, y), or a loader whose batches are (x, y) or dicts with a "labels" entry.'
        )
    batch = Batch(map_inputs(Tensor.detach, as_inputs(x)), as_tensor(y, "y").detach())
    if count_rows(batch.x) != len(batch.y):
        raise ValueError(
            f"x has {count_rows(batch.x)} rows but y has {len(batch.y)}. Give them the same length, "
            "with one row per example."
        )
    return batch


class Data:
    """The user's rows, as (x, y) or as an iterable of batches.

    Attributes
    ----------
    first : Batch
        The first batch as it came, from which a model learns how to `prepare` the rest.
    prepare : callable
        Checks a batch, given the number of its first row, and gives it the network's dtype and device.
    """

    def __init__(self, source: Any) -> None:
        source = as_loader(source)
        self.in_memory = _is_pair(source)
        if not isinstance(source, Iterable) or is_array(source):
            raise TypeError(f"data must be (x, y) or a loader of batches, not {type(source).__name__}.")
        self.one_shot = isinstance(source, Iterator)
        self._source: Any = [source] if self.in_memory else source
        stream = itertools.filterfalse(_is_empty, self._source)
        raw = next(stream, None)
        if raw is None:
            raise NoRowsError("The data has no rows. Pass at least one example; a generator may be used up.")
        self.first = _as_batch(raw)
        self.columns = column_names(split_batch(raw)[0])
        self.prepare: Callable[[Batch, int], Batch] = lambda batch, first_row: batch
        self.progress = False
        self._unread: Iterator[Any] | None = itertools.chain([raw], stream)
        self._held: list[Batch] | None = None
        self._rows: int | None = None
        if self.in_memory:
            self._source, self._unread, self._rows = [self.first], None, len(self.first.y)
        if isinstance(source, DataLoader) and source.drop_last and _drops_rows(source):
            warn("The loader has drop_last=True, so its last rows are left out. Set drop_last=False.")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_unread": None}

    @property
    def rows(self) -> int:
        """The number of rows, which may cost a pass."""
        if self._rows is None:
            self._rows = sum(len(batch.y) for batch in self.batches(1024))
        return self._rows

    @property
    def expected_rows(self) -> int | None:
        """The number of rows as a loader announces it, or None where counting would use the data up."""
        sampler = getattr(self._source, "sampler", None)
        if self._rows is None and isinstance(sampler, Sized) and getattr(self._source, "batch_size", None):
            return len(sampler)
        return self._rows if self.one_shot else self.rows

    @property
    def table(self) -> Batch | None:
        """Every row in one batch, if the rows are held and all have one shape."""
        return self._held[0] if self._held and len(self._held) == 1 else None

    @property
    def is_table(self) -> bool:
        return self.table is not None

    def require_second_pass(self, reason: str) -> None:
        if self.one_shot:
            raise ValueError(
                f"The data is a one-shot iterator, but {reason} needs more than one pass. "
                "Pass a list of its batches, or a DataLoader."
            )

    def _read(self) -> Iterator[Batch]:
        stream, self._unread = self._unread, None
        if stream is None:
            self.require_second_pass("this")
            stream = itertools.filterfalse(_is_empty, self._source)
        return map(_as_batch, stream)

    def batches(self, rows: int) -> Iterator[Batch]:
        """Prepared batches, cut or joined to take the memory of `rows` rows shaped like the first."""
        done, waiting, size = 0, list[Batch](), 0
        for batch in self._held or self._read():
            limit = max(1, rows * row_size(self.first.x) // row_size(batch.x))
            for start in range(0, len(batch.y), limit):
                piece = batch if len(batch.y) <= limit else batch.take(slice(start, start + limit))
                piece = piece if self._held else self.prepare(piece, done)
                if waiting and (size + len(piece.y) > limit or row_shapes(piece) != row_shapes(waiting[0])):
                    yield join(waiting)
                    waiting, size = [], 0
                waiting.append(piece)
                done, size = done + len(piece.y), size + len(piece.y)
        if not waiting:
            raise ValueError("The data gave no rows on a second pass. Pass a list or a DataLoader.")
        self._rows = done
        yield join(waiting)

    def sum(self, term: Callable[[Batch], list[Any]], rows: int) -> list[Any]:
        """Add up `term` over all rows. Its entries are fresh tensors, which add, or lists, which join."""
        batches = self.batches(rows)
        if self.progress:
            batches = progress_bar("Reading the data", True, batches, unit=" batches")
        total: list[Any] = []
        for batch in batches:
            if not total:
                total = term(batch)
                continue
            for index, entry in enumerate(term(batch)):
                total[index] += entry
        return total

    def estimate(self, term: Callable[[Batch], list[Tensor]], minibatches: Iterator[Batch]) -> list[Tensor]:
        """The sum of `term` over all rows, estimated from the next minibatch."""
        batch = next(minibatches)
        return [entry.mul_(self.rows / len(batch.y)) for entry in term(batch)]

    def all_gather(self, items: list[Any]) -> list[Any]:
        """What was found from `batches`, for all rows. Only on a shard is that more than was given."""
        return items

    def common_seed(self, seed: int | None) -> int | None:
        """The seed for draws that go into a sum, which must be the same wherever its rows are."""
        return seed

    def some_rows(self, count: int) -> Batch:
        """Up to this many prepared rows, the same on every call."""
        first = self.first.take(slice(count))
        return first if self._held else self.prepare(first, 0)

    def fair_rows(self, count: int) -> Batch | None:
        """A fair sample of about this many rows, if that costs no pass. Held rows are scattered already."""
        if not self.in_memory:
            return None
        return self.table.take(slice(count)) if self.table else next(self.minibatches(count))

    def minibatches(self, rows: int) -> Iterator[Batch]:
        """Batches without end. Rows in memory are shuffled anew on each pass; a loader keeps its own order."""
        whole = self.table or (self.first if self.in_memory and not self._held else None)
        while True:
            if whole is None:
                batches = self.batches(rows)
                if self._held:
                    listed = list(batches)
                    batches = (listed[index] for index in torch.randperm(len(listed), device="cpu").tolist())
                yield from batches
            elif len(whole.y) <= rows and self._held:
                yield whole
            else:
                order = torch.randperm(len(whole.y), device=whole.y.device if self._held else "cpu")
                for chosen in order.tensor_split(-(-len(order) // rows)):
                    yield whole.take(chosen) if self._held else self.prepare(whole.take(chosen), 0)

    def cached(self, ordered: bool = True) -> "Data":
        """The same rows, checked, and copied into memory if they are few enough.

        `ordered` sorts them by content. A search for w_MAP amplifies rounding, so only a fixed order of
        summation makes its result independent of the order in which the rows came.
        """
        kept, size = [], 0
        for batch in self.batches(max(1, HELD_BYTES // 64 // row_size(self.first.x))):
            size += byte_size(*batch.tensors)
            if size <= HELD_BYTES:
                kept.append(batch)
            elif not self.in_memory:
                break
        if size > HELD_BYTES:
            return self
        if all(row_shapes(batch) == row_shapes(kept[0]) for batch in kept):
            table = join(kept)
            order = _content_order(table) if ordered else torch.arange(len(table.y), device=table.y.device)
            return self.replaced([table.take(order)])
        return self.replaced([Batch(map_inputs(Tensor.clone, x), y.clone()) for x, y in kept])

    def mapped(self, change: Callable[[Batch], Batch | None], rows: int, most_rows: float) -> "Data | None":
        """The changed batches, in memory, or None if there are too many rows or the change refuses a batch."""
        if (self.expected_rows or 0) > most_rows:
            return None
        changed = []
        for batch in map(change, self.batches(rows)):
            if batch is None:
                return None
            changed.append(batch)
        return self.replaced(changed)

    def with_rows(self, prepared: Batch) -> "Data | None":
        """These rows and some more, if they are held in one table."""
        return self.table and self.replaced([self.table, prepared])

    def replaced(self, prepared: list[Batch]) -> "Data":
        data = copy.copy(self)
        data._held, data._source, data.first = prepared, None, prepared[0]
        data._rows, data.in_memory, data.one_shot = sum(len(batch.y) for batch in prepared), True, False
        return data


def _drops_rows(loader: DataLoader) -> bool:
    return not isinstance(loader.sampler, Sized) or len(loader.sampler) % (loader.batch_size or 1) != 0


def _content_order(table: Batch) -> Tensor:
    """Sort by a fixed projection with no simple ratios, on which only equal rows tie."""
    key = torch.zeros(len(table.y), dtype=torch.float64, device=table.y.device)
    for number, tensor in enumerate(table.tensors, start=1):
        flat = tensor.reshape(len(key), -1).double()
        steps = torch.arange(1, flat.shape[1] + 1, dtype=key.dtype, device=key.device)
        key += flat @ (steps.square() * number**0.5).sin()
    # The sine scatters neighbours, so that any run of rows is a fair sample.
    return (key * 1e3).sin().argsort(stable=True)
