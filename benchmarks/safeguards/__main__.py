"""Switch each heuristic off alone, and compare the score and the CPU time on the same splits.

`python -m benchmarks.safeguards NAME ...` runs only the named experiments.
"""

import math
import signal
import sys
import time
import warnings
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import numpy as np

import laplacebnn as lb
from benchmarks.measuring import print_header, print_row
from benchmarks.safeguards.cases import load
from benchmarks.safeguards.experiments import EXPERIMENTS, SWITCHES
from benchmarks.safeguards.scenarios import FailedFitError


class Result(NamedTuple):
    score: float
    seconds: float
    failed: bool


class OutOfTime(BaseException):
    """Not an Exception, so that the library cannot catch it."""


def interrupt(*_):
    raise OutOfTime


def switched_off(heuristic):
    if heuristic is None:
        return nullcontext()
    name, value = SWITCHES[heuristic]
    return mock.patch(f"laplacebnn.{name}", value)


def measure(job, split, heuristic, cap_seconds, score):
    """Run the job without the heuristic. It fails if it raises, runs out of time or does not converge."""
    fitted = None
    failed = True
    with switched_off(heuristic), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, cap_seconds)
        try:
            fitted = job()
            failed = any(warning.category is lb.ConvergenceWarning for warning in caught)
        except FailedFitError as error:
            fitted = error.args[0]
        except (OutOfTime, ValueError, RuntimeError):
            pass
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        seconds = time.process_time() - start
    if fitted is None:
        return Result(math.nan, seconds, failed)
    return Result(score(fitted, split), seconds, failed)


def mean_and_error(values):
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return math.nan, math.nan
    return values.mean(), values.std(ddof=1) / math.sqrt(len(values))


def run_experiment(name):
    experiment = EXPERIMENTS[name]
    results = {heuristic: [] for heuristic in (None, *experiment.heuristics)}
    for seed in range(experiment.pairs):
        split = load(experiment.tables[seed % len(experiment.tables)], experiment.rows, seed)
        job = experiment.scenario(split, seed)
        if seed == 0:
            measure(job, split, None, 3, experiment.score)  # lazy imports must not count against the baseline
        for heuristic, own in results.items():
            own.append(measure(job, split, heuristic, experiment.cap_seconds, experiment.score))
    on = Result(*np.array(results.pop(None)).T)
    for heuristic, own in results.items():
        off = Result(*np.array(own).T)
        change, change_error = mean_and_error(off.score - on.score)
        log_ratio, log_ratio_error = mean_and_error(np.log(off.seconds / on.seconds))
        ratio = math.exp(log_ratio)
        print_row(
            heuristic,
            name,
            experiment.pairs,
            "" if math.isnan(change) else f"{change:+.3f} ± {change_error:.3f}",
            f"{ratio:.2f} ± {ratio * log_ratio_error:.2f}",
            f"{on.failed.sum():.0f}, {off.failed.sum():.0f}",
        )


def main():
    signal.signal(signal.SIGPROF, interrupt)
    warnings.simplefilter("ignore", lb.FitWarning)
    print_header("heuristic", "experiment", "pairs", "score without it", "time without it", "failures with, without")
    for name in sys.argv[1:] or EXPERIMENTS:
        run_experiment(name)


if __name__ == "__main__":
    main()
