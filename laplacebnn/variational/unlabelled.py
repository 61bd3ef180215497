"""Rows with no targets: checked, cut into batches, and split into training and held-out rows."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.random import permutation
from laplacebnn.data import dataset
from laplacebnn.data.inputs import as_tensor, byte_size, check_finite, column_names, is_array
from laplacebnn.data.loaders import split_batch
from laplacebnn.data.sampling import as_loader, one_pass

#: One row in this many is held out, up to `MAX_HELD_OUT` rows.
HOLD_OUT_EVERY = 10
MAX_HELD_OUT = 1000


def _is_table(x: Any) -> bool:
    """Return whether `x` is one table of rows, as opposed to a loader of batches.

    A list is a table if it holds numbers or flat rows, and a loader if it holds tables, dicts or (x, y) pairs.
    """
    if not isinstance(x, list | tuple):
        return is_array(x) or isinstance(x, str) or not isinstance(x, Iterable)
    if not x:
        return True
    first = x[0]
    if isinstance(first, list | tuple):
        return not (first and is_array(first[0]))
    return not isinstance(first, Mapping) and len(getattr(first, "shape", ())) < 2


def _input_tensor(batch: Any) -> Tensor:
    """Return the one input tensor of a loader's batch, without its labels."""
    x, _ = split_batch(batch)
    if isinstance(x, Mapping | tuple):
        if len(x) != 1:
            raise ValueError(f"A batch holds {len(x)} inputs, but a VAE models one tensor. Yield x or (x, y).")
        (x,) = x.values() if isinstance(x, Mapping) else x
    return as_tensor(x, "x").detach()


def _row_hashes(rows: Tensor) -> Tensor:
    """Return a hash of each row, [N]. Integer arithmetic does not round, so a row has the same hash in any batch."""
    bits = rows.reshape(len(rows), -1).float().contiguous().view(torch.int32).long()
    # The odd multiplier of the xorshift* generator spreads small integers over all 64 bits.
    factors = torch.arange(1, bits.shape[1] + 1, device=rows.device) * 0x2545F4914F6CDD1D
    return (bits * (factors ^ (factors >> 29))).sum(1)


def _check_binary(batch: Tensor, first_row: int) -> None:
    not_binary = (batch != 0) & (batch != 1)
    if not_binary.any():
        index = tuple(not_binary.nonzero()[0].tolist())
        raise ValueError(
            f"A Bernoulli likelihood needs x to be 0 or 1, but row {first_row + index[0]} holds "
            f'{batch[index].item():g}. Binarise x, or pass likelihood="gaussian".'
        )


def _shuffled_batches(table: Tensor, indices: Tensor, batch_size: int) -> Iterator[Tensor]:
    """Yield full batches of `table[indices]` without end, in a new order on each pass."""
    batch_size = min(batch_size, len(indices))
    while True:
        indices = indices[permutation(len(indices), indices.device)]
        for start in range(0, len(indices) - batch_size + 1, batch_size):
            yield table[indices[start : start + batch_size]]


class Rows:
    """A VAE's data: an array, which is never copied whole, or a loader, whose labels are dropped.

    With `ordered`, a loader is read in the order of its dataset.

    Attributes
    ----------
    shape : tuple of int
        The shape of one row.
    dtype, device
        Those of the first batch.
    columns : tuple of str or None
        The column names, if `x` is a data frame.
    """

    def __init__(self, x: Any, ordered: bool = False) -> None:
        x = as_loader(x, ordered=ordered)
        is_one_batch = isinstance(x, Mapping) or (isinstance(x, tuple) and len(x) == 2 and all(map(is_array, x)))
        if is_one_batch:
            x = [x]
        self.columns = column_names(x)
        self._table = as_tensor(x, "x").detach() if _is_table(x) else None
        self._source = x if self._table is None else [self._table]
        stream = map(_input_tensor, one_pass(self._source))
        first = next(stream, None)
        if first is None:
            raise ValueError("x has no rows. Pass at least one example; a generator may be used up.")
        # The pass that was started to look at the first batch. The next reader finishes it.
        self._started_pass: Iterator[Tensor] | None = itertools.chain([first], stream)
        self.shape = tuple(first.shape[1:])
        self.dtype = first.dtype
        self.device = first.device
        if 0 in self.shape:
            raise ValueError(f"The rows of x have shape {self.shape}, which holds no values.")

    def _read(self) -> Iterator[Tensor]:
        """Yield the source's batches once, checking that their rows have one shape."""
        stream = self._started_pass
        self._started_pass = None
        if stream is None:
            if isinstance(self._source, Iterator):
                raise ValueError("x is a one-shot iterator, too large to keep for more passes. Pass a DataLoader.")
            stream = map(_input_tensor, one_pass(self._source))
        batch = None
        for batch in stream:
            if batch.shape[1:] != self.shape:
                raise ValueError(f"x has rows of shape {self.shape} and {tuple(batch.shape[1:])}. Give all one shape.")
            yield batch
        if batch is None:
            raise ValueError("x gave no rows on a second pass. Pass a list or a DataLoader.")

    def checked(self, batch_size: int, like: Tensor, binary: bool) -> Iterator[Tensor]:
        """Yield the rows once, with the dtype and device of `like`. They must be finite, and 0 or 1 if `binary`."""
        rows_read = 0
        for loaded in self._read():
            for start in range(0, len(loaded), batch_size):
                batch = loaded[start : start + batch_size].to(like)
                check_finite(batch, "x", rows_read, self.columns)
                if binary:
                    _check_binary(batch, rows_read)
                rows_read += len(batch)
                yield batch

    def cache(self) -> None:
        """Copy a loader's rows into memory if they are small enough, so that they can be shuffled and split."""
        if self._table is not None:
            return
        batches = []
        total_bytes = 0
        for batch in self._read():
            total_bytes += byte_size(batch)
            if total_bytes > dataset.MAX_CACHED_BYTES:
                return
            batches.append(batch.clone())
        self._table = torch.cat(batches)
        self._source = [self._table]

    def split(self, n_rows: int, batch_size: int, hold: bool) -> tuple[Iterator[Tensor], Tensor | None]:
        """Return endless training batches, and the held-out rows, which are None unless `hold`.

        `n_rows` is the total number of rows.
        """
        n_held_out = min(n_rows // HOLD_OUT_EVERY, MAX_HELD_OUT) if hold else 0
        if self._table is not None:
            order = permutation(n_rows, self.device)
            held_out = self._table[order[:n_held_out]] if n_held_out else None
            return _shuffled_batches(self._table, order[n_held_out:], batch_size), held_out
        if not n_held_out:
            return self._streamed_batches(batch_size), None
        held_out = self._every_nth_row(n_rows // n_held_out)[:n_held_out]
        # A loader may shuffle, so the held-out rows are recognised by their content.
        hashes = torch.cat([_row_hashes(batch) for batch in held_out.split(batch_size)]).unique()
        if len(hashes) < 0.99 * n_held_out:
            # Rows repeat, and dropping every copy of them would change the training distribution.
            return self._streamed_batches(batch_size), held_out
        return self._streamed_batches(batch_size, excluded_hashes=hashes), held_out

    def _every_nth_row(self, stride: int) -> Tensor:
        selected = []
        rows_read = 0
        for batch in self._read():
            offset = -rows_read % stride
            selected.append(batch[offset::stride].clone())
            rows_read += len(batch)
        return torch.cat(selected)

    def _streamed_batches(self, batch_size: int, excluded_hashes: Tensor | None = None) -> Iterator[Tensor]:
        """Yield full batches without end, in the loader's order, skipping the rows that have an excluded hash."""
        buffer: list[Tensor] = []
        while True:
            for loaded in self._read():
                for piece in loaded.split(batch_size):
                    if excluded_hashes is not None:
                        piece = piece[~torch.isin(_row_hashes(piece), excluded_hashes)]
                    buffer.append(piece)
                    if sum(map(len, buffer)) >= batch_size:
                        rows = torch.cat(buffer)
                        buffer = [rows[batch_size:]]
                        yield rows[:batch_size]
