"""Every inference method on its defaults, side by side, at the alpha and beta that the evidence chose.

`python -m benchmarks.methods Ripley yacht` runs only those sets, and `... yacht SVGD HMC` only those methods. Laplace
always runs, since the others take its alpha and beta. The distances need HMC.
"""

import warnings
from dataclasses import replace
from functools import partial

import laplacebnn as lb
from benchmarks.datasets import csv_table, standardised, uci
from benchmarks.measuring import chosen, time_in_turn

SETS = ("Ripley", "yacht", "boston", "energy")
METHODS = ("mean_field", "planar", "SVGD", "HMC")
#: The options that cut each kind of method short, for a warm-up.
BRIEF = {
    lb.Laplace: {"tune": lb.Evidence(max_rounds=1)},
    lb.VI: {"steps": 5},
    lb.SVGD: {"steps": 5},
    lb.HMC: {"warmup": 2, "samples": 8, "max_leapfrog": 2},
}


def regression(name):
    x, y, x_test, y_test, _ = standardised(*uci(name, 0))
    return lb.Model(lb.mlp(x.shape[1], (50,), 1, seed=0)), (x, y), (x_test, y_test)


def ripley():
    train, test = csv_table("ripley_synth_train"), csv_table("ripley_synth_test")
    centre, spread = train[:, -3:-1].mean(0), train[:, -3:-1].std(0)
    data, test = (((table[:, -3:-1] - centre) / spread, table[:, -1]) for table in (train, test))
    return lb.Model(lb.mlp(2, (8,), 1, seed=0), lb.Bernoulli()), data, test


def fitted(model, data, method, brief):
    """Return the posterior, and the warnings of its fit."""
    if brief:
        method = replace(method, **BRIEF[type(method)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return lb.fit(model, data, method, seed=0, progress=False), caught


def side_by_side(title, model, data, test, names):
    print(f"\n### {title}\n", flush=True)
    post, _ = fitted(model, data, lb.Laplace(), brief=False)
    methods = {
        "mean_field": lb.VI("mean_field"),
        "planar": lb.VI("planar", base=post),
        "SVGD": lb.SVGD(),
        "HMC": lb.HMC(),
    }
    sides = {"Laplace": partial(fitted, model, data, lb.Laplace())}
    sides |= {name: partial(fitted, post.model, data, methods[name]) for name in names}
    posteriors = {}
    for name, [timing] in time_in_turn(sides, [False], repeats=1, warm_up=True).items():
        posterior, caught = timing.result
        posterior.provenance.seconds = timing.seconds  # `compare` would print the fit's own wall-clock time
        posteriors[name] = posterior
        # A warning is part of the result, so it is printed with the table.
        for warning in caught:
            print(f"{name}: {warning.message}", flush=True)
    reference = "HMC" if "HMC" in names else None
    print(lb.compare(posteriors, test, reference=reference, progress=False))
    print(f"Laplace's own ELBO: {post.elbo():.1f}", flush=True)
    if reference:
        print(posteriors[reference].health, flush=True)


if __name__ == "__main__":
    sets, names = chosen(SETS, METHODS)
    for name in sets:
        side_by_side(name, *(ripley() if name == "Ripley" else regression(name)), names)
