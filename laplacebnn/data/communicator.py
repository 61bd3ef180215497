"""Collective operations over a `torch.distributed` group, in which an error on one rank is raised on all."""

import pickle
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from laplacebnn.core.devices import CPU, copy_to_device
from laplacebnn.core.messages import abridged

OUT_OF_STEP = (
    "The ranks fell out of step. Each must make the same calls with a Shard, in the same order, and on the same "
    "kind of hardware, since different rounding sends an optimiser along a different path."
)

#: The attribute that marks an error which must not be sent: all ranks have it already, or the group is broken.
_DO_NOT_SEND = "_known_to_every_rank"


def _mark_do_not_send(error: Exception) -> Exception:
    setattr(error, _DO_NOT_SEND, True)
    return error


def _describe_error(error: Exception) -> tuple[type[Exception], str, dict[str, Any]]:
    """Return the class, message and attributes from which another rank can rebuild `error`.

    An unknown class may be missing on that rank, or fail to rebuild there, so it is sent as a RuntimeError.
    """
    kind = type(error)
    if kind.__module__.startswith("laplacebnn") or kind in (ValueError, TypeError, RuntimeError, FloatingPointError):
        return kind, str(error), vars(error)
    return RuntimeError, f"{kind.__name__}: {error}", {}


def format_ranks(ranks: list[int]) -> str:
    """Return text such as "rank 1" or "ranks 1, 3"."""
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {abridged(ranks)}"


class Communicator:
    """Exchanges values within a process group. Every rank must make the same calls, in the same order.

    An exchange starts with a `barrier`. A rank that has failed joins that barrier with its error, so the other ranks
    raise the error too and do not wait for ever.

    Attributes
    ----------
    rank, size : int
        This process's rank in the group, and the number of processes.
    pending_error : Exception or None
        An error on this rank that the next `barrier` will raise on all.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank = distributed.get_rank(group)
        self.size = distributed.get_world_size(group)
        # NCCL sends only tensors that are on the GPU.
        self._gpu_only = "cpu:" not in distributed.get_backend_config(group)
        self._device = torch.device("cuda", torch.cuda.current_device()) if self._gpu_only else CPU
        self.pending_error: Exception | None = None

    @contextmanager
    def _explain_lost_connection(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            message = f"Another rank died, or did not arrive within the process group's timeout: {error}"
            raise _mark_do_not_send(RuntimeError(message)) from error

    def _exchange(self, pickled: bytes) -> list[Any]:
        """Send this rank's pickle, and return every rank's unpickled value."""
        received = [b""] * self.size
        with self._explain_lost_connection(), CPU:
            distributed.all_gather_object(received, pickled, self._group)
        return list(map(pickle.loads, received))

    def barrier(self, topic: Any, flag: bool = False, failure: Exception | None = None) -> bool:
        """Wait for all the ranks, and return whether any of them set `flag`.

        If any rank has a `failure` or a pending error, all raise it. All raise a RuntimeError if their `topic`s differ,
        which means that they have reached different points in the program.
        """
        # Of all the ranks' errors, those of the highest priority are raised. A pending one caused any later one.
        error = failure if self.pending_error is None else self.pending_error
        priority = int(failure is not None) if self.pending_error is None else 2
        self.pending_error = None
        checksum = zlib.crc32(repr(topic).encode())
        # The maximum of the negated checksums gives their minimum in the same message.
        header = torch.tensor([priority, flag, checksum, -checksum], device=self._device)
        with self._explain_lost_connection():
            distributed.all_reduce(header, distributed.ReduceOp.MAX, self._group)
            max_priority, any_flag, max_checksum, negated_min_checksum = header.tolist()
        if max_priority:
            self._raise_on_all_ranks(error if priority == max_priority else None)
        if max_checksum != -negated_min_checksum:
            raise _mark_do_not_send(RuntimeError(OUT_OF_STEP))
        return bool(any_flag)

    def _raise_on_all_ranks(self, local_error: Exception | None) -> None:
        """Raise the error of the lowest failed rank. The message names the ranks that had it, unless all did."""
        description = None if local_error is None else _describe_error(local_error)
        descriptions = self._exchange(pickle.dumps(description))
        kind, message, attributes = next(filter(None, descriptions))
        ranks = [rank for rank, other in enumerate(descriptions) if other and other[:2] == (kind, message)]
        if local_error is not None and len(ranks) == self.size:
            raise _mark_do_not_send(local_error)
        # The constructor is skipped, since its arguments are unknown.
        error = kind.__new__(kind)
        error.args = (f"On {format_ranks(ranks)}: {message}",)
        error.__dict__ = attributes
        raise _mark_do_not_send(error) from local_error

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Send any error in this block to the other ranks, which raise it at their next `barrier`."""
        try:
            yield
        except Exception as error:
            if not hasattr(error, _DO_NOT_SEND):
                self.barrier("failure", failure=error)
            raise

    def all_gather(self, value: Any, device: torch.device = CPU) -> list[Any]:
        """Return every rank's `value`, in rank order, with its tensors on `device`."""
        with self.propagate_errors():
            # The copy is needed on the CPU too: the pickle of a slice would hold the whole tensor's storage.
            pickled = pickle.dumps(copy_to_device(value, CPU))
        self.barrier("gather")
        values = self._exchange(pickled)
        return values if device == CPU else copy_to_device(values, device)

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """Overwrite each tensor with its sum over the ranks. This takes one message per dtype, and no barrier."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            same_dtype = [tensor for tensor in tensors if tensor.dtype == dtype]
            if len(same_dtype) == 1 and self._can_send_in_place(same_dtype[0]):
                self._all_reduce(same_dtype[0].view(-1))
                continue
            flat = torch.cat([tensor.flatten() for tensor in same_dtype])
            if self._gpu_only:
                flat = flat.to(self._device)
            self._all_reduce(flat)
            for tensor, piece in zip(same_dtype, flat.split([tensor.numel() for tensor in same_dtype])):
                tensor.copy_(piece.view(tensor.shape))

    def _can_send_in_place(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous() and (not self._gpu_only or tensor.device == self._device)

    def _all_reduce(self, flat: Tensor) -> None:
        with self._explain_lost_connection():
            distributed.all_reduce(flat, group=self._group)
