"""Memory limits and batch sizes."""

import os

import torch

from laplacebnn.core.errors import TooLargeError

#: The number of elements in one batch, by device type. A CPU is fastest when a batch fits in its cache.
BATCH_NUMEL = {"cpu": 2**22}
#: The same for every other device, which is fastest on large batches.
ACCELERATOR_BATCH_NUMEL = 2**27

#: The default memory limit, as a fraction of a GPU's or the host's memory, and in bytes where that is unknown.
GPU_MEMORY_FRACTION = 0.8
HOST_MEMORY_FRACTION = 0.5
FALLBACK_LIMIT_BYTES = 8e9


def batch_rows(row_numel: float, device: torch.device) -> int:
    """Return how many rows to put in a batch on `device`, if each row needs `row_numel` elements."""
    batch_numel = BATCH_NUMEL.get(device.type, ACCELERATOR_BATCH_NUMEL)
    return max(1, int(batch_numel // row_numel))


def memory_limit(device: torch.device) -> float:
    """Return the bytes that one job may use: `LAPLACEBNN_MEMORY_GB`, or else a fraction of the device's memory."""
    if "LAPLACEBNN_MEMORY_GB" in os.environ:
        return float(os.environ["LAPLACEBNN_MEMORY_GB"]) * 1e9
    if device.type == "cuda":
        return GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
    if os.name == "posix":
        return HOST_MEMORY_FRACTION * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return FALLBACK_LIMIT_BYTES


def check_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    """Raise a TooLargeError if `needed` bytes exceed the limit. The message starts with `what` and ends in `remedy`."""
    limit = memory_limit(device)
    if needed > limit:
        raise TooLargeError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and the limit is {limit / 1e9:,.1f} GB "
            f"(LAPLACEBNN_MEMORY_GB sets it). {remedy}"
        )
