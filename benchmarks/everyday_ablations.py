"""Switch off each of the estimators' rules for everyday tables, on tables that did not set it.

`python -m benchmarks.everyday_ablations "several modes,matching the mean"` runs only those.
"""

import math
import sys
import warnings
from unittest import mock

import numpy as np
import pandas as pd

import laplacebnn as lb
from benchmarks.everyday import ours
from benchmarks.everyday_tables import split
from benchmarks.measuring import print_header, print_row

SKEWED = ("NMES1988", "Tobacco", "k401k")
CLASSES = ("hpc_data", "email", "Chile", "stackoverflow", "wa_churn")
FEW = ("4 of ChickWeight", "4 of gapminder", "4 of Males")
REGIMES = ("whiteside", "ToothGrowth", "TeachingRatings", "HousePrices")
#: The name to replace in `laplacebnn.estimators`, what replaces it, and the tables.
SWITCHES = {
    "several modes": ("deep_fitting.MODES_COST", (math.inf, math.inf), SKEWED),
    "matching the mean": ("committee.with_mean_matched", lambda stack, _: (stack, True), SKEWED),
    "the search for groups": ("committee.find_grouping", lambda *_: None, ("ChickWeight", "gapminder")),
    "tails for few groups": ("stacking.Stacker._for_few_groups", lambda _, own, __: own, FEW),
    "effects of levels": ("encoder.LONG_LEVELS", math.inf, ("Sacramento", "InstEval")),
    "a scale for each series": ("series.LEAST_GAIN", math.inf, ("Grunfeld", "economics_long")),
    "constant columns": ("stack.Stack.with_average_effects", lambda stack, _: stack, REGIMES),
    "decay by the noise": ("deep_training.weight_decay", lambda *_: 0.1, (*CLASSES, *SKEWED, "Sacramento")),
}
SPLITS = 2


def four_groups(name, index):
    """Train on four groups, and test on the usual fifth of them."""
    case = split(name, 0)
    rows = case.groups.isin(np.random.default_rng(index).permutation(case.groups.unique())[:4])
    return case._replace(x=case.x[rows], y=case.y[rows], groups=case.groups[rows])


def scores(name):
    if name in FEW:
        return pd.concat([ours(four_groups(name.split()[-1], index), is_told=True)() for index in range(8)])
    return pd.concat([ours(split(name, index))() for index in range(SPLITS)])


def main(rules=None):
    warnings.simplefilter("ignore", lb.FitWarning)
    print_header("rule", "table", "log-likelihood without it", "bias with, without", "coverage with, without")
    defaults = {}
    for rule, (target, value, names) in SWITCHES.items():
        for name in names if rules is None or rule in rules.split(",") else ():
            if name not in defaults:
                defaults[name] = scores(name)
            with mock.patch(f"laplacebnn.estimators.{target}", value):
                both = defaults[name], scores(name)
            change = both[1]["log-likelihood"] - both[0]["log-likelihood"]
            cells = ["", ""]
            if "error" in both[0]:
                cells[0] = ", ".join(f"{np.mean(own.error) / own.error.sem():+.1f}" for own in both)
                cells[1] = ", ".join(f"{own.covered.mean():.0%}" for own in both)
            print_row(rule, name, f"{change.mean():+.3f} ± {change.sem():.3f}", *cells)


if __name__ == "__main__":
    main(*sys.argv[1:])
