"""The one way to time, peak memory, command lines and Markdown tables."""

import ctypes
import gc
import inspect
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

#: Set by `--device`, so that fresh processes have it too.
DEVICE = torch.device(os.environ.get("BENCHMARK_DEVICE", "cpu"))


class Timing(NamedTuple):
    """What a side last returned or yielded, and the least seconds that each of its stages took."""

    result: Any
    stages: tuple[float, ...]

    @property
    def seconds(self):
        return sum(self.stages)


def wall_clock():
    """Elapsed seconds, for work on several threads or processes, or on a GPU."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize(DEVICE)
    return time.perf_counter()


#: CPU time leaves out what a shared machine gives to other processes.
DEFAULT_CLOCK = time.process_time if DEVICE.type == "cpu" else wall_clock


def time_in_turn(sides, cases, *, repeats, warm_up=None, clock=DEFAULT_CLOCK):
    """Time functions against each other: warm each, then let them take turns, and keep the best time of each.

    Parameters
    ----------
    sides : dict of functions, by name
        Each takes one case. A generator function is timed in stages, and each `yield` ends one.
    cases : sequence
        The inputs, such as the splits of a data set. Every side is given every one.
    repeats : int
        How often each side is timed on each case.
    warm_up : optional
        A small case that runs the same code, which every side is given once, untimed. By default, the first case.

    Returns
    -------
    dict
        For each side's name, a list with a `Timing` for each case.
    """
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, but it is {repeats}.")
    for side in sides.values():
        _run(side, cases[0] if warm_up is None else warm_up, clock)

    timings = {name: [None] * len(cases) for name in sides}
    for _ in range(repeats):
        for index, case in enumerate(cases):
            for name, side in sides.items():
                result, stages = _run(side, case, clock)
                if earlier := timings[name][index]:
                    stages = tuple(map(min, stages, earlier.stages))
                timings[name][index] = Timing(result, stages)
    return timings


def _run(side, case, clock):
    gc.collect()  # so that no side pays for another's garbage
    start = clock()
    result = side(case)
    if not inspect.isgenerator(result):
        return Timing(result, (clock() - start,))
    stages = []
    for value in result:  # noqa: B007
        end = clock()
        stages.append(end - start)
        start = end
    return Timing(value, tuple(stages))


def mean_seconds(timings):
    return sum(timing.seconds for timing in timings) / len(timings)


def _status(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def with_peak_memory(function, *arguments):
    """The result, and how far the process's resident memory, or the GPU's, rose meanwhile, in MiB. Linux only.

    Call it in a fresh process, after a small run of the same code has made its lazy imports.
    """
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats(DEVICE)
        before = torch.cuda.memory_allocated(DEVICE)
        return function(*arguments), (torch.cuda.max_memory_allocated(DEVICE) - before) / 2**20
    ctypes.CDLL(None).malloc_trim(0)  # or what the small run freed would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    result = function(*arguments)
    return result, _status("VmHWM") - before


def in_fresh_process(function, *arguments):
    """So that memory which an earlier measurement freed is not reused unseen."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def chosen(*groups):
    """For each group of names, return those that are on the command line, or the whole group if none is."""
    known = [str(name) for group in groups for name in group]
    if unknown := [word for word in sys.argv[1:] if word not in known]:
        raise SystemExit(f"{', '.join(unknown)}: choose from {', '.join(known)}.")
    return [[name for name in group if str(name) in sys.argv[1:]] or list(group) for group in groups]


def print_chosen_tables(tables):
    """Call the functions that the command line names, or all of them."""
    [names] = chosen(tables)
    for name in names:
        tables[name]()
        print()


def print_header(*columns):
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
