"""The standard likelihoods: seven real fits beside R's (`beside_r`), and the time on ever more rows (`scaling`).

`beside_r` needs Rscript, with the packages survival, ordinal, glmmTMB and jsonlite.
"""

import json
import shutil
import warnings
from functools import partial

import numpy as np

import laplacebnn as lb
from benchmarks.datasets import data_folder
from benchmarks.measuring import print_chosen_tables, print_header, print_row, time_in_turn
from benchmarks.r_session import r_session

#: Each data set's likelihood, and the function that fits it in R.
SETS = {
    "menarche": (lb.Binomial(), "glm"),
    "insurance": (lb.Poisson(), "glm"),
    "lung": (lb.Weibull(), "survreg"),
    "wine": (lb.Ordinal(5), "clm"),
    "ozone": (lb.Gamma(), "glmmTMB"),
    "swiss": (lb.Beta(), "glmmTMB"),
    "salamanders": (lb.ZeroInflated(lb.Poisson()), "glmmTMB"),
}
SIZES = (10**4, 10**5, 10**6)


def fit(likelihood, columns):
    """Return the slope of a line and its standard error. Ordinal's cuts take the place of the intercept."""
    if isinstance(likelihood, lb.Ordinal):
        model = lb.curve(lambda x, b: b * x, {"b": 0.0}, likelihood)
    else:
        model = lb.curve(lambda x, a, b: a + b * x, {"a": 0.0, "b": 0.0}, likelihood)
    known = {name: columns[name] for name in ("trials", "exposure") if name in columns}
    censored = columns["event"] == 0 if "event" in columns else None
    targets = lb.Targets(columns["y"], right_censored=censored, **known)
    slope = lb.fit(model, (columns["x"], targets), progress=False).parameters()["b"]
    return slope["estimate"], slope["std"]


def beside_r():
    if not shutil.which("Rscript"):
        print("The comparison with R is left out, since Rscript is not installed.")
        return
    path = data_folder() / "r_models.json"
    sets = json.loads(path.read_text())

    def ours(name):
        return fit(SETS[name][0], {key: np.array(column, float) for key, column in sets[name]["data"].items()})

    with r_session(__file__, path) as session:
        print_header("set", "likelihood", "our ms", "R's ms", "ratio", "slope less R's", "standard error over R's")
        for name, (likelihood, function) in SETS.items():
            timings = time_in_turn({"ours": ours, "R": session.fit}, [name], repeats=5, clock=session.clock)
            [own], [peer] = timings.values()
            (slope, std), (their_slope, their_std) = own.result, peer.result
            times = f"{1e3 * own.seconds:.0f}", f"{1e3 * peer.seconds:.0f} (`{function}`)"
            ratios = f"{own.seconds / peer.seconds:.1f}", f"{(slope - their_slope) / their_std:.3f}"
            print_row(name, type(likelihood).__name__, *times, *ratios, f"{std / their_std:.3f}")


def simulated(name, rows):
    """Columns like those of this data set, with a slope of 0.5. About half of the lifetimes are censored."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows)
    mean = np.exp(0.5 * x)
    if name == "lung":
        life, end = mean * rng.weibull(1.5, rows), rng.exponential(1.2, rows)
        return {"x": x, "y": np.minimum(life, end), "event": life < end}
    if name == "wine":
        return {"x": x, "y": np.digitize(0.5 * x + rng.logistic(size=rows), [-2, -0.5, 0.5, 2])}
    if name == "ozone":
        return {"x": x, "y": mean * rng.gamma(3, 1 / 3, rows)}
    return {"x": x, "y": rng.binomial(10, mean / (1 + mean)), "trials": np.full(rows, 10)}


def scaling():
    print_header("likelihood", *(f"{rows:,} rows, s" for rows in SIZES))
    for name in ("menarche", "ozone", "lung", "wine"):
        likelihood = SETS[name][0]
        cases = [simulated(name, rows) for rows in SIZES]
        [timings] = time_in_turn({"ours": partial(fit, likelihood)}, cases, repeats=1).values()
        print_row(type(likelihood).__name__, *(f"{timing.seconds:.2f}" for timing in timings))


if __name__ == "__main__":
    warnings.simplefilter("ignore", lb.FitWarning)  # insurance is overdispersed
    print_chosen_tables({"beside_r": beside_r, "scaling": scaling})
