"""Rows with no targets: checked, cut into batches, and split into training and held-out rows."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from laplacebnn.data import dataset
from laplacebnn.data.inputs import as_tensor, byte_size, check_finite, column_names, is_array

#: One row in HELD_SHARE is held out, up to MOST_HELD of them.
HELD_SHARE, MOST_HELD = 10, 1000


def _is_table(x: Any) -> bool:
    """A list is a loader if it holds tables or (x, y) pairs, and a table if it holds numbers or flat rows."""
    if isinstance(x, list | tuple) and x:
        if isinstance(x[0], list | tuple):
            return not (x[0] and is_array(x[0][0]))
        return not isinstance(x[0], Mapping) and len(getattr(x[0], "shape", ())) < 2
    return is_array(x) or isinstance(x, str | list | tuple) or not isinstance(x, Iterable)


def _tensor(batch: Any) -> Tensor:
    x = dataset.split_batch(batch)[0]
    if isinstance(x, Mapping | tuple):
        if len(x) != 1:
            raise ValueError(f"A batch holds {len(x)} inputs, but a VAE models one tensor. Yield x or (x, y).")
        (x,) = x.values() if isinstance(x, Mapping) else x
    return as_tensor(x, "x").detach()


def _hashes(rows: Tensor) -> Tensor:
    """In integers, so that a row has the same hash in any batch."""
    bits = rows.reshape(len(rows), -1).float().contiguous().view(torch.int32).long()
    factors = torch.arange(1, bits.shape[1] + 1, device=rows.device) * 0x2545F4914F6CDD1D
    return (bits * (factors ^ (factors >> 29))).sum(1)


class Rows:
    """An array, which is never copied whole, or a loader, whose labels are dropped."""

    def __init__(self, x: Any) -> None:
        x = dataset.as_loader(x)
        if isinstance(x, Mapping) or (isinstance(x, tuple) and len(x) == 2 and all(map(is_array, x))):
            x = [x]
        self.columns = column_names(x)
        self._table = as_tensor(x, "x").detach() if _is_table(x) else None
        self._source = x if self._table is None else [self._table]
        self._unread: Iterator[Tensor] | None = map(_tensor, self._source)
        first = next(self._unread, None)
        if first is None:
            raise ValueError("x has no rows. Pass at least one example; a generator may be used up.")
        self._unread = itertools.chain([first], self._unread)
        self.shape, self.dtype, self.device = tuple(first.shape[1:]), first.dtype, first.device
        if 0 in self.shape:
            raise ValueError(f"The rows of x have shape {self.shape}, which holds no values.")

    def _read(self) -> Iterator[Tensor]:
        stream, self._unread = self._unread, None
        if stream is None and isinstance(self._source, Iterator):
            raise ValueError("x is a one-shot iterator, too large to keep for more passes. Pass a DataLoader.")
        batch = None
        for batch in stream or map(_tensor, self._source):
            if batch.shape[1:] != self.shape:
                raise ValueError(f"x has rows of shape {self.shape} and {tuple(batch.shape[1:])}. Give all one shape.")
            yield batch
        if batch is None:
            raise ValueError("x gave no rows on a second pass. Pass a list or a DataLoader.")

    def checked(self, size: int, like: Tensor, binary: bool) -> Iterator[Tensor]:
        """One pass in batches of up to `size` rows, with the dtype and device of `like`."""
        done = 0
        for whole in self._read():
            for start in range(0, len(whole), size):
                batch = whole[start : start + size].to(like)
                check_finite(batch, "x", done, self.columns)
                if binary and (outside := (batch != 0) & (batch != 1)).any():
                    place = tuple(outside.nonzero()[0].tolist())
                    raise ValueError(
                        f"A Bernoulli likelihood needs x to be 0 or 1, but row {done + place[0]} holds "
                        f'{batch[place].item():g}. Binarise x, or pass likelihood="gaussian".'
                    )
                done += len(batch)
                yield batch

    def keep(self) -> None:
        """Copy a loader's rows if they are few enough, so that they can be shuffled and split."""
        if self._table is not None:
            return
        kept, size = [], 0
        for batch in self._read():
            size += byte_size(batch)
            if size > dataset.HELD_BYTES:
                return
            kept.append(batch.clone())
        self._table = torch.cat(kept)
        self._source = [self._table]

    def split(self, count: int, size: int, hold: bool) -> tuple[Iterator[Tensor], Tensor | None]:
        """Training batches without end, and the rows held out of them, given the number of rows in all."""
        held = min(count // HELD_SHARE, MOST_HELD) if hold else 0
        if self._table is not None:
            order = torch.randperm(count, device=self.device)
            return self._shuffled(self._table, order[held:], size), self._table[order[:held]] if held else None
        if not held:
            return self._streamed(size, lambda batch: batch), None
        stride, done, picked = count // held, 0, []
        for batch in self._read():
            picked.append(batch[-done % stride :: stride].clone())
            done += len(batch)
        # A loader may shuffle, so its held-out rows are known by content.
        rows = torch.cat(picked)[:held]
        hashes = torch.cat([_hashes(part) for part in rows.split(size)]).unique()
        if len(hashes) < 0.99 * held:
            # Rows repeat, and to drop every copy would change the distribution.
            return self._streamed(size, lambda batch: batch), rows
        return self._streamed(size, lambda batch: batch[~torch.isin(_hashes(batch), hashes)]), rows

    @staticmethod
    def _shuffled(table: Tensor, rows: Tensor, size: int) -> Iterator[Tensor]:
        size = min(size, len(rows))
        while True:
            rows = rows[torch.randperm(len(rows), device=rows.device)]
            for start in range(0, len(rows) - size + 1, size):
                yield table[rows[start : start + size]]

    def _streamed(self, size: int, select: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        waiting = list[Tensor]()
        while True:
            for whole in self._read():
                for part in whole.split(size):
                    waiting.append(select(part))
                    if sum(map(len, waiting)) >= size:
                        rows = torch.cat(waiting)
                        waiting = [rows[size:]]
                        yield rows[:size]
