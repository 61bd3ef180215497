"""The estimators beside CatBoost on tables that are skewed, bounded, grouped or ordered in time.

`python -m benchmarks.everyday held_back` runs one half, and `... flights,geyser` some tables. "stores" is simulated.
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from scipy import stats
from sklearn.model_selection import GroupShuffleSplit

import laplacebnn as lb
from benchmarks.everyday_tables import DEVELOPED, HELD_BACK, TABLES, split, stores
from benchmarks.measuring import mean_seconds, print_header, print_row, time_in_turn
from benchmarks.raw_tables import PEER, for_catboost, is_numeric

HALVES = {"developed": [*DEVELOPED, "stores"], "held_back": list(HELD_BACK)}
DRAWS = 400


def scores(y, log_probs, means, draws, interval):
    """Return each test row's scores. The CRPS is from draws [DRAWS, n], sorted to find their mean distance."""
    y = y.to_numpy()
    spread = (2 * np.arange(DRAWS) + 1 - DRAWS) @ np.sort(draws, 0) / (DRAWS * (DRAWS - 1))
    columns = {"log-likelihood": log_probs, "error": means - y, "CRPS": abs(draws - y).mean(0) - spread}
    return pd.DataFrame(columns | {"covered": (interval[0] <= y) & (y <= interval[1])})


def class_scores(model, x, y):
    return pd.DataFrame(
        {"log-likelihood": np.log(model.predict_proba(x)[np.arange(len(y)), np.searchsorted(model.classes_, y)])}
    )


def ours(case, is_told=False):
    """Return a function that scores the fit, so that only the fit is timed."""
    groups = case.groups if is_told else None
    if not is_numeric(case.y):
        model = lb.BayesianMLPClassifier(random_state=0, verbose=False).fit(case.x, case.y, groups=groups)
        return partial(class_scores, model, case.x_test, case.y_test)
    model = lb.BayesianMLPRegressor(random_state=0, verbose=False).fit(case.x, case.y, groups=groups)

    def scored():
        predictive = model.predictive(case.x_test)
        draws = predictive.sample(DRAWS, seed=0)[..., 0].numpy()
        interval = [end[:, 0].numpy() for end in predictive.interval(0.95)]
        return scores(
            case.y_test, predictive.log_prob(case.y_test).numpy(), model.predict(case.x_test), draws, interval
        )

    return scored


def catboost(case):
    """Return a function that scores each of the peer's models, by name. It stops on whole groups, if there are any."""
    (x, categories), (x_test, _) = map(for_catboost, case[:2])
    groups = np.arange(len(x)) if case.groups is None else case.groups
    train, stop = next(GroupShuffleSplit(test_size=0.2, random_state=0).split(x, groups=groups))
    options = PEER | {"cat_features": categories}

    def fitted(model, y):
        return model.fit(x.iloc[train], y[train], eval_set=(x.iloc[stop], y[stop]))

    y = case.y.to_numpy()
    if not is_numeric(y):
        return {"classes": partial(class_scores, fitted(CatBoostClassifier(**options), y), x_test, case.y_test)}
    peers = {}
    for on_logs in (False, True)[: 1 + (min(y.min(), case.y_test.min()) > 0)]:
        values = np.log(y) if on_logs else y
        for loss in ("RMSE", "RMSEWithUncertainty"):
            model = fitted(CatBoostRegressor(loss_function=loss, **options), values)
            if loss == "RMSE":
                mean, variance = model.predict(x_test), np.mean((model.predict(x.iloc[stop]) - values[stop]) ** 2)
            else:
                mean, variance = model.predict(x_test).T
            std = np.broadcast_to(np.sqrt(variance), mean.shape)
            peers[on_logs, loss] = partial(
                peer_scores, stats.lognorm(std, scale=np.exp(mean)) if on_logs else stats.norm(mean, std), case
            )
    return peers


def peer_scores(distribution, case):
    """A target on an end of the training range that many rows share is scored by its tail, as ours is."""
    y = case.y_test.to_numpy()
    log_probs = distribution.logpdf(y)
    for end, log_tail in ((case.y.min(), distribution.logcdf), (case.y.max(), distribution.logsf)):
        if (case.y == end).mean() > 0.02:
            log_probs = np.where(y == end, log_tail(y), log_probs)
    draws = distribution.rvs((DRAWS, len(y)), random_state=0)
    return scores(case.y_test, log_probs, distribution.mean(), draws, distribution.interval(0.95))


def cases_of(name):
    """All five fifths of a small or grouped table, two of another, and the one cut of a table in time."""
    if name == "stores":
        return [stores(index) for index in range(2)]
    first = split(name, 0)
    count = 1 if TABLES[name].kind == "in time" else 5 if len(first.x) < 600 or first.groups is not None else 2
    return [first, *(split(name, index) for index in range(1, count))]


def print_table(name):
    cases = cases_of(name)
    x = cases[0].x.sample(min(200, len(cases[0].x)), random_state=0)
    warm_up = cases[0]._replace(x=x, y=cases[0].y[x.index], groups=None)
    timings = time_in_turn({"ours": ours, "peer": catboost}, cases, repeats=1, warm_up=warm_up)
    own = pd.concat([timing.result() for timing in timings["ours"]])
    peers = [pd.concat([timing.result[key]() for timing in timings["peer"]]) for key in timings["peer"][0].result]
    best = max(peer["log-likelihood"].mean() for peer in peers)
    cells = [f"{own['log-likelihood'].mean():.3f}", f"{own['log-likelihood'].mean() - best:+.3f}", "", "", "", ""]
    if "error" in own:
        rmse, *their_rmses = (np.sqrt((rows.error**2).mean()) for rows in (own, *peers))
        coverage = f"{own.covered.mean():.1%}"
        if cases[0].groups is not None:
            coverage += f", told {pd.concat([ours(case, is_told=True)() for case in cases]).covered.mean():.1%}"
        crps = f"{own.CRPS.mean():.3g} ({min(peer.CRPS.mean() for peer in peers):.3g})"
        cells[2:] = (
            f"{rmse:.3g} ({min(their_rmses):.3g})",
            crps,
            f"{own.error.mean() / stats.sem(own.error):+.1f}",
            coverage,
        )
    seconds, peer_seconds = map(mean_seconds, timings.values())
    kind = TABLES[name].kind if name in TABLES else "490 levels"
    print_row(name, kind, *cells, f"{seconds:.1f} ({peer_seconds:.1f})")


def main(part="developed,held_back"):
    warnings.simplefilter("ignore", lb.FitWarning)
    for name in part.split(","):
        print_header(name, "kind", "log-likelihood", "lead", "RMSE", "CRPS", "bias", "coverage", "seconds")
        for table in HALVES.get(name, [name]):
            print_table(table)


if __name__ == "__main__":
    main(*sys.argv[1:])
