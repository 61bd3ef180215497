"""Rows that depend on each other: beside lme4 and nlme (`beside_r`), beside statsmodels, and on more rows (`scaling`).

`beside_r` needs Rscript, with the packages lme4, nlme and jsonlite.
"""

import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import signal

import laplacebnn as lb
from benchmarks.datasets import data_folder
from benchmarks.measuring import (
    in_fresh_process,
    print_chosen_tables,
    print_header,
    print_row,
    time_in_turn,
    with_peak_memory,
)
from benchmarks.r_session import r_session


def line(x, a, b):
    return a + b * x


def concentration(x, ke, ka, cl):
    hours, dose = x
    return dose * (ke + ka - cl).exp() * ((-ke.exp() * hours).exp() - (-ka.exp() * hours).exp()) / (ka.exp() - ke.exp())


def pooled(start):
    return lb.Parameter(start, by_group="pooled")


TWO_EFFECTS = lb.curve(line, {"a": pooled(0.0), "b": pooled(0.0)})
TREND = lb.curve(line, {"a": 0.0, "b": 0.0}, lb.Gaussian(correlation=lb.AR(2)))
#: Each data set's model, and the function that fits it in R.
SETS = {
    "sleepstudy": (TWO_EFFECTS, "lmer"),
    "cbpp": (lb.curve(line, {"a": pooled(0.0), "b": 0.0}, lb.Binomial()), "glmer"),
    "theophylline": (
        lb.curve(concentration, {"ke": -2.5, "ka": pooled(0.5), "cl": pooled(-3.0)}, correlated=False),
        "nlme",
    ),
    "lake_huron": (TREND, "gls"),
    "simulated": (TWO_EFFECTS, "lmer"),
}


def fit(model, columns):
    """Return the last parameter and its standard error."""
    y = lb.Targets(columns["y"], **{name: columns[name] for name in ("trials", "group", "position") if name in columns})
    x = (columns["x"], columns["dose"]) if "dose" in columns else columns["x"]
    *_, last = lb.fit(model, (x, y), progress=False).parameters().values()
    return last["estimate"], last["std"]


def groups_of_ten(groups):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(groups), 10)
    x = rng.normal(size=len(group))
    a, b = rng.multivariate_normal([1, 2], [[1, 0.2], [0.2, 0.25]], groups)[group].T
    return {"x": x, "y": a + b * x + rng.normal(size=len(x)), "group": group}


def series(rows):
    t = np.arange(rows)
    noise = signal.lfilter([1], [1, -1, 0.3], np.random.default_rng(0).normal(size=rows))
    return {"x": t / rows, "y": t / rows + noise, "position": t}


def print_comparison(name, peer_name, timings):
    [own], [peer] = timings.values()
    (estimate, std), (their_estimate, their_std) = own.result, peer.result
    times = f"{own.seconds:.3f}", f"{peer.seconds:.3f} (`{peer_name}`)", f"{own.seconds / peer.seconds:.2f}"
    print_row(name, *times, f"{(estimate - their_estimate) / their_std:.3f}", f"{std / their_std:.3f}")


COLUMNS = "set", "our seconds", "the peer's", "ratio", "estimate less the peer's", "standard error over the peer's"


def beside_r():
    if not shutil.which("Rscript"):
        print("The comparison with R is left out, since Rscript is not installed.")
        return
    real = data_folder() / "r_models.json"
    simulated = {"simulated": {"data": {name: own.tolist() for name, own in groups_of_ten(20_000).items()}}}
    sets = json.loads(real.read_text()) | simulated
    columns = {name: {key: np.array(own) for key, own in sets[name]["data"].items()} for name in SETS}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "simulated.json")
        path.write_text(json.dumps(simulated))
        with r_session(__file__, real, path) as session:
            print_header(*COLUMNS)
            for name, (_, function) in SETS.items():
                sides = {"ours": lambda name: fit(SETS[name][0], columns[name]), "R": session.fit}
                print_comparison(name, function, time_in_turn(sides, [name], repeats=3, clock=session.clock))


def beside_statsmodels():
    from statsmodels.regression.mixed_linear_model import MixedLM

    def theirs(columns):
        design = np.c_[np.ones_like(columns["x"]), columns["x"]]
        result = MixedLM(columns["y"], design, columns["group"], design).fit(method="lbfgs")
        return result.fe_params[1], result.bse_fe[1]

    sides = {"ours": lambda columns: fit(TWO_EFFECTS, columns), "statsmodels": theirs}
    print_header(*COLUMNS)
    timings = time_in_turn(sides, [groups_of_ten(2000)], repeats=3, warm_up=groups_of_ten(50))
    print_comparison("2,000 groups", "MixedLM", timings)


def _seconds_and_memory(kind, rows):
    model, simulate = (TWO_EFFECTS, lambda rows: groups_of_ten(rows // 10)) if kind == "groups" else (TREND, series)
    fit(model, simulate(300))
    columns = simulate(rows)
    start = time.process_time()
    _, memory = with_peak_memory(fit, model, columns)
    return time.process_time() - start, memory


def scaling():
    print_header("work", "rows", "seconds", "MiB")
    for kind, sizes in (("groups", (20_000, 200_000, 2_000_000)), ("series", (10**4, 10**5, 10**6))):
        for rows in sizes:
            seconds, memory = in_fresh_process(_seconds_and_memory, kind, rows)
            print_row(kind, f"{rows:,}", f"{seconds:.2f}", f"{memory:.0f}")


if __name__ == "__main__":
    print_chosen_tables({"beside_r": beside_r, "beside_statsmodels": beside_statsmodels, "scaling": scaling})
