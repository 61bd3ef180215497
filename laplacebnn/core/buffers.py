"""Keeping the results of many batches in a few large allocations.

A small result that outlives its batch lies between that batch's large temporaries on the heap. The gaps that they
leave are then too small for the next batch's, so the process grows with every batch.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

#: Each tensor in a block starts at a multiple of this many elements, so that it is aligned as a new one would be.
ALIGNMENT = 64
#: A new block has eight times the bytes stored so far, up to this size.
LARGEST_BLOCK_BYTES = 64 * 2**20


def concatenate(parts: Iterable[Tensor], rows: int = 0) -> Tensor:
    """Return `torch.cat` of the parts, copying each as it arrives. `rows` is their total length, if that is known."""
    joined = None
    done = 0
    for part in parts:
        end = done + part.shape[0]
        if joined is None and end == rows:
            joined = part.clone(memory_format=torch.contiguous_format)
            done = end
            continue
        if joined is None:
            joined = part.new_empty(max(rows, end), *part.shape[1:])
        if part.shape[1:] != joined.shape[1:]:
            raise ValueError("The batches' outputs differ in shape. Pad them alike, or predict each on its own.")
        if end > len(joined):
            earlier = joined[:done]
            joined = part.new_empty(2 * end, *part.shape[1:])
            joined[:done] = earlier
        joined[done:end] = part
        done = end
    assert joined is not None
    return joined if done == joined.shape[0] else joined[:done].clone()


class BlockStore:
    """Copies tensors of any shapes into shared blocks of memory."""

    def __init__(self) -> None:
        #: The unused end of the latest block, for each dtype and device.
        self._free: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        self._bytes = 0

    def copy(self, tensor: Tensor) -> Tensor:
        """Return a copy with the same order of axes in memory, which decides the rounding of sums over it."""
        key = (tensor.dtype, tensor.device)
        numel = tensor.numel()
        self._bytes += numel * tensor.element_size()
        free = self._free.get(key)
        if free is None or len(free) < numel:
            block_bytes = min(8 * self._bytes, LARGEST_BLOCK_BYTES)
            free = tensor.new_empty(max(numel, block_bytes // tensor.element_size()))
        self._free[key] = free[numel + -numel % ALIGNMENT :]
        axes = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        place = free[:numel].view([tensor.shape[axis] for axis in axes])
        return place.permute(sorted(range(tensor.ndim), key=axes.__getitem__)).copy_(tensor)
