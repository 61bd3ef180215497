"""The processes of a `torch.distributed` group, kept in step: a failure on one is raised on all."""

import pickle
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from laplacebnn.core.devices import CPU, moved

OUT_OF_STEP = (
    "The ranks fell out of step. Each must make the same calls with a Shard, in the same order, and on the same "
    "kind of hardware, since other rounding leads a search elsewhere."
)
#: Set on an error that every rank has, or that no rank can be told of.
_SHARED = "_known_to_every_rank"


def _shared(error: Exception) -> Exception:
    setattr(error, _SHARED, True)
    return error


def _portable(error: Exception) -> tuple[type[Exception], str, dict[str, Any]]:
    """Its class, message and attributes. A foreign class may not exist, or not rebuild, on another rank."""
    kind = type(error)
    if kind.__module__.startswith("laplacebnn") or kind in (ValueError, TypeError, RuntimeError, FloatingPointError):
        return kind, str(error), vars(error)
    return RuntimeError, f"{kind.__name__}: {error}", {}


def format_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{', ...' * (len(ranks) > 8)}"


class Communicator:
    """Every method is collective. An exchange starts with a `meet`, which a rank that has failed joins too."""

    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size = group, distributed.get_rank(group), distributed.get_world_size(group)
        self._nccl = "cpu:" not in distributed.get_backend_config(group)
        self._device = torch.device("cuda", torch.cuda.current_device()) if self._nccl else CPU
        #: A failure that waits for the next meeting.
        self.pending: Exception | None = None

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            message = f"Another rank died, or did not arrive within the process group's timeout: {error}"
            raise _shared(RuntimeError(message)) from error

    def _objects(self, pickled: bytes) -> list[Any]:
        everyones = [b""] * self.size
        with self._connected(), CPU:
            distributed.all_gather_object(everyones, pickled, self._group)
        return list(map(pickle.loads, everyones))

    def barrier(self, topic: Any, flag: bool = False, failure: Exception | None = None) -> bool:
        """Wait for the others, which must have come for the same `topic`. Returns whether any raised its flag."""
        # A pending failure is the cause of whatever has gone wrong since, here or on another rank.
        error, urgency = self.pending or failure, 2 if self.pending else int(failure is not None)
        self.pending, code = None, zlib.crc32(repr(topic).encode())
        header = torch.tensor([urgency, flag, code, -code], device=self._device)
        with self._connected():
            distributed.all_reduce(header, distributed.ReduceOp.MAX, self._group)
            failed, flagged, highest, lowest = header.tolist()
        if failed:
            self._raise_everywhere(error if urgency == failed else None)
        if highest != -lowest:
            raise _shared(RuntimeError(OUT_OF_STEP))
        return bool(flagged)

    def _raise_everywhere(self, own: Exception | None) -> None:
        errors = self._objects(pickle.dumps(None if own is None else _portable(own)))
        kind, message, attributes = next(filter(None, errors))
        ranks = [rank for rank, error in enumerate(errors) if error and error[:2] == (kind, message)]
        if own is not None and len(ranks) == self.size:
            raise _shared(own)
        error = kind.__new__(kind)
        error.args, error.__dict__ = (f"On {format_ranks(ranks)}: {message}",), attributes
        raise _shared(error) from own

    @contextmanager
    def together(self) -> Iterator[None]:
        """Take a failure in this block to the meeting that the others hold next."""
        try:
            yield
        except Exception as error:
            if not hasattr(error, _SHARED):
                self.barrier("failure", failure=error)
            raise

    def gather(self, value: Any, device: torch.device = CPU) -> list[Any]:
        """Every rank's value, in order, with its tensors on `device`."""
        with self.together():
            pickled = pickle.dumps(moved(value, CPU))
        self.barrier("gather")
        return moved(self._objects(pickled), device)

    def add(self, tensors: list[Tensor]) -> None:
        """Replace each by its sum over the ranks, in one message for each dtype, with no meeting."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            flat = torch.cat([tensor.flatten() for tensor in alike]).to(self._device if self._nccl else None)
            with self._connected():
                distributed.all_reduce(flat, group=self._group)
            for tensor, piece in zip(alike, flat.split([tensor.numel() for tensor in alike])):
                tensor.copy_(piece.view(tensor.shape))
