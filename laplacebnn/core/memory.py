"""Memory limits and batch sizes."""

import math
import os
from functools import cache
from pathlib import Path

import torch

from laplacebnn.core.errors import TooLargeError, check_count

#: The number of elements in one batch, by device type. A CPU is fastest when a batch fits in its cache.
BATCH_NUMEL = {"cpu": 2**22}
#: The same for every other device, which is fastest on large batches.
ACCELERATOR_BATCH_NUMEL = 2**27
#: The number of elements in a temporary that is read several times, so that it stays in a CPU's nearest caches.
CACHE_NUMEL = 2**18


def batch_rows(row_numel: float, device: torch.device) -> int:
    """Return how many rows to put in a batch on `device`, if each row needs `row_numel` elements."""
    batch_numel = BATCH_NUMEL.get(device.type, ACCELERATOR_BATCH_NUMEL)
    return max(1, int(batch_numel // row_numel))


def cache_rows(row_numel: float, device: torch.device) -> int:
    """Return how many rows of a batch to work on at a time, if each needs `row_numel` elements of a temporary."""
    return max(1, int(CACHE_NUMEL // row_numel)) if device.type == "cpu" else batch_rows(row_numel, device)


@cache
def reuse_freed_memory() -> None:
    """Have the C allocator keep one batch's memory for the next, and not hand it back to the system.

    Fresh pages can take longer than the arithmetic on them. glibc keeps up to twice the largest block that has been
    freed so far, if that was under 32 MiB. So this frees such a block, without ever touching it.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def memory_limit(device: torch.device) -> float:
    """Return the bytes that one job may use: `LAPLACEBNN_MEMORY_GB`, or else a share of the device's memory.

    The share is 80% of a GPU, or half of the host or container. Where the size is unknown, the limit is 8 GB.
    """
    if "LAPLACEBNN_MEMORY_GB" in os.environ:
        return float(os.environ["LAPLACEBNN_MEMORY_GB"]) * 1e9
    if device.type == "cuda":
        return 0.8 * torch.cuda.get_device_properties(device).total_memory
    if os.name == "posix":
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return 0.5 * min(physical, _cgroup_limit())
    return 8e9


@cache
def _cgroup_limit(root: Path = Path("/")) -> float:
    """Return the least memory limit in bytes of this process's control groups and their ancestors, or infinity.

    That is how Linux limits a container or a batch job.
    """
    files = []
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            mount, name = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):  # version 1
            mount, name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # A container may see its own group at the mount itself, which is the last of these.
        relative = Path(group.lstrip("/"))
        files += [root / mount / folder / name for folder in (relative, *relative.parents)]
    return min((int(text) for text in map(_read_text, files) if text.isdecimal()), default=math.inf)


def _read_text(path: Path) -> str:
    """Return a file's stripped text, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def check_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    """Raise a TooLargeError if `needed` bytes exceed the limit. The message starts with `what` and ends in `remedy`."""
    limit = memory_limit(device)
    if needed > limit:
        raise TooLargeError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and the limit is {limit / 1e9:,.1f} GB "
            f"(LAPLACEBNN_MEMORY_GB sets it). {remedy}"
        )


def check_draws(name: str, count: int, numel: int, device: torch.device) -> None:
    """Check the option `name`, which counts draws of `numel` numbers each, and refuse more than memory holds."""
    check_count(name, count)
    check_memory(24 * count * numel, device, f"{name}={count:,}", f"Lower {name}.")
