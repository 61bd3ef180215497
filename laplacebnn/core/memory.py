"""Memory limits and batch sizes."""

import os

import torch

from laplacebnn.core.errors import TooLargeError

# The numbers in one batch. A CPU is fastest when they stay in its cache, a GPU when it has many at once.
BATCH_NUMEL = {"cpu": 2**22}

ACCELERATOR_BATCH_NUMEL = 2**27


def batch_rows(row_numel: float, device: torch.device) -> int:
    return max(1, int(BATCH_NUMEL.get(device.type, ACCELERATOR_BATCH_NUMEL) // row_numel))


def memory_limit(device: torch.device) -> float:
    """The bytes that one job may take: `LAPLACEBNN_MEMORY_GB`, or else most of the device's memory."""
    if "LAPLACEBNN_MEMORY_GB" in os.environ:
        return float(os.environ["LAPLACEBNN_MEMORY_GB"]) * 1e9
    if device.type == "cuda":
        return 0.8 * torch.cuda.get_device_properties(device).total_memory
    return 0.5 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else 8e9


def check_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    limit = memory_limit(device)
    if needed > limit:
        raise TooLargeError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and the limit is {limit / 1e9:,.1f} GB "
            f"(LAPLACEBNN_MEMORY_GB sets it). {remedy}"
        )
