"""One process against two on protein, and what each structure sends in a round of the evidence loop."""

import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import distributed, multiprocessing

import laplacebnn as lb
from benchmarks.measuring import (
    DEVICE,
    in_fresh_process,
    print_header,
    print_row,
    time_in_turn,
    wall_clock,
    with_peak_memory,
)
from benchmarks.scaling import FEW_ROWS, ROUNDS, fit, protein
from benchmarks.scaling import memory as memory_alone

ROWS = 45_730
REPEATS = 3


def together(data, device, rounds):
    """Yield once both ranks are ready, and again once both are done. A rank with no data sits idle."""
    distributed.barrier()
    yield
    if data is not None:
        fit(data, rounds, "full", device)
    distributed.barrier()
    yield


def traffic(shard, structure, device):
    """The sums in one round, and the bytes of one rank's part of them."""
    totals = []
    for rounds in (1, 1 + ROUNDS):
        with mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as counted:
            fit(shard, rounds, structure, device)
        sent = [call.args[0] for call in counted.call_args_list]
        totals.append(
            torch.tensor([sum("group" in c.kwargs for c in counted.call_args_list), sum(t.nbytes for t in sent)])
        )
    return ((totals[1] - totals[0]) / ROUNDS).tolist()


def as_rank(rank, size, folder):
    device = torch.device("cuda", rank) if DEVICE.type == "cuda" else DEVICE
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, (folder / "store").as_uri(), world_size=size, rank=rank)
    x, y = (part[rank::size].copy() for part in protein(ROWS))
    fit(lb.Shard((x[:FEW_ROWS], y[:FEW_ROWS])), 1, "full", device)
    memory = with_peak_memory(fit, lb.Shard((x, y)), 1, "full", device)[1]
    # Unconnected halves show what the machine's two cores can give.
    kinds = {"one": protein(ROWS) if rank == 0 else None, "two": lb.Shard((x, y)), "unconnected": (x, y)}
    sides = {name: partial(together, data, device) for name, data in kinds.items()}
    timings = time_in_turn(sides, [ROUNDS], repeats=REPEATS, warm_up=1, clock=wall_clock)
    result = [timing.stages[-1] for [timing] in timings.values()], memory
    few = lb.Shard((x[:1000], y[:1000]))
    sent = {str(structure): traffic(few, structure, device) for structure in ("full", "kron", "diag", lb.LowRank(50))}
    if rank == 0:
        torch.save((result, sent), folder / "result.pt")
    distributed.destroy_process_group()


def main():
    if DEVICE.type == "cuda" and torch.cuda.device_count() < 2:
        print("Two ranks need two GPUs.")
        return
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(as_rank, (2, Path(folder)), 2)
        (times, memory), sent = torch.load(Path(folder) / "result.pt")
    print_header("processes", "rows of each", "seconds", "ratio", "peak working memory, MiB")
    kinds = (
        ("one", 1, f"{in_fresh_process(memory_alone, ROWS):.0f}"),
        ("two", 2, f"{memory:.0f}"),
        ("two, unconnected", 2, ""),
    )
    for (name, size, peak), seconds in zip(kinds, times):
        print_row(name, f"{ROWS // size:,}", f"{seconds:.2f}", f"{times[0] / seconds:.2f}x", peak)
    print()
    print_header("structure", "sums in a round", "kB")
    for structure, (sums, size) in sent.items():
        print_row(structure, f"{sums:.0f}", f"{size / 1e3:,.0f}")


if __name__ == "__main__":
    main()
