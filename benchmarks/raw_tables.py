"""The estimators on their defaults beside CatBoost, on raw tables.

`python -m benchmarks.raw_tables bike,ames 2` runs two splits of two tables.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from scipy import stats
from sklearn.model_selection import train_test_split

import laplacebnn as lb
from benchmarks.datasets import data_folder
from benchmarks.measuring import in_fresh_process, mean_seconds, print_header, print_row, time_in_turn, with_peak_memory

TABLES = {
    "hitters": ("hitters.csv", "Salary"),
    "airfoil": ("airfoil.csv", "target"),
    "attrition": ("attrition.csv", "Attrition"),
    "credit": ("credit.csv", "Status"),
    "ames": ("ames.csv.gz", "Sale_Price"),
    "bike": ("bike.csv.gz", "cnt"),
    "diamonds": ("diamonds.csv.gz", "price"),
}
SPLITS = 5
LONG_SPLITS = {"ames": 2, "bike": 2, "diamonds": 2}
PEER = {"thread_count": 1, "verbose": False, "allow_writing_files": False, "early_stopping_rounds": 50}


def split(name, seed, rows=None):
    file, target = TABLES[name]
    table = pd.read_csv(data_folder() / "tables" / file)
    if "dteday" in table:
        table["dteday"] = pd.to_datetime(table["dteday"])
    table = table if rows is None else table.sample(rows, random_state=0)
    return train_test_split(table.drop(columns=target), table[target], test_size=0.2, random_state=seed)


def is_numeric(y):
    return y.dtype.kind in "if"


def ours(case):
    """The mean log-likelihood, and for numbers each test row's prediction and interval, and whether that covers it."""
    x, x_test, y, y_test = case
    if not is_numeric(y):
        model = lb.BayesianMLPClassifier(random_state=0, verbose=False).fit(x, y)
        return lb.compare({"": model}, (x_test, y_test))[""]["log_likelihood"], None
    predictive = lb.BayesianMLPRegressor(random_state=0, verbose=False).fit(x, y).predictive(x_test)
    lower, upper = (end[:, 0].numpy() for end in predictive.interval(0.95))
    rows = {"rank": stats.rankdata(predictive.mean[:, 0]) / len(lower), "lower": lower}
    return float(predictive.log_prob(y_test).mean()), pd.DataFrame(rows | {"covered": y_test.between(lower, upper)})


def for_catboost(x):
    dates = x.select_dtypes(["datetime", "datetimetz"]).astype("int64")
    text = x.select_dtypes(exclude=["number", "datetime", "datetimetz"]).fillna("missing")
    return x.assign(**dates, **text), list(text)


def catboost(case):
    """The mean log-likelihood of each of the peer's models, by name."""
    (x, categories), (x_test, _) = map(for_catboost, case[:2])
    x, x_stop, y, y_stop = train_test_split(x, case[2], test_size=0.2, random_state=0)
    y_test = case[3]
    options = PEER | {"cat_features": categories}
    if not is_numeric(y):
        model = CatBoostClassifier(**options).fit(x, y, eval_set=(x_stop, y_stop))
        probs = model.predict_proba(x_test)[np.arange(len(y_test)), np.searchsorted(model.classes_, y_test)]
        return {"classes": np.log(probs).mean()}
    scores = {}
    for scale, transform in {"plain": np.asarray, "log": np.log}.items():
        log_jacobian = -np.log(y_test).mean() if scale == "log" else 0
        for loss in ("RMSE", "RMSEWithUncertainty"):
            model = CatBoostRegressor(loss_function=loss, **options)
            model.fit(x, transform(y), eval_set=(x_stop, transform(y_stop)))
            found = model.predict(x_test)
            if loss == "RMSE":
                found = found, np.mean((model.predict(x_stop) - transform(y_stop)) ** 2)
            mean, variance = found if loss == "RMSE" else found.T
            scores[scale, loss] = stats.norm.logpdf(transform(y_test), mean, np.sqrt(variance)).mean() + log_jacobian
    return scores


def memory():
    ours(split("diamonds", 0, 100))
    return with_peak_memory(ours, split("diamonds", 0))[1]


def main(names=None, splits=None):
    warnings.simplefilter("ignore", lb.FitWarning)
    print_header("table", "splits", "log-likelihood", "CatBoost", "lead", "seconds", "CatBoost's", "ratio", "coverage")
    rows = []
    for name in names.split(",") if names else TABLES:
        cases = [split(name, seed) for seed in range(int(splits or LONG_SPLITS.get(name, SPLITS)))]
        timings = time_in_turn({"ours": ours, "peer": catboost}, cases, repeats=1, warm_up=split(name, 0, 90))
        scores, own_rows = zip(*(timing.result for timing in timings["ours"]))
        peer = pd.DataFrame([timing.result for timing in timings["peer"]])
        best = peer[peer.mean().idxmax()]
        lead = f"{np.mean(scores) - best.mean():+.3f}" + (
            f" ± {stats.sem(np.array(scores) - best):.3f}" * (len(cases) > 1)
        )
        seconds, peer_seconds = map(mean_seconds, timings.values())
        coverage = "" if own_rows[0] is None else f"{pd.concat(own_rows).covered.mean():.1%}"
        times = f"{seconds:.1f}", f"{peer_seconds:.1f}", f"{seconds / peer_seconds:.1f}"
        print_row(name, len(cases), f"{np.mean(scores):.3f}", f"{best.mean():.3f}", lead, *times, coverage)
        rows += [] if own_rows[0] is None else [pd.concat(own_rows).assign(table=name)]
    if rows:
        table = pd.concat(rows)
        by_fifth = table.groupby(["table", np.ceil(5 * table["rank"].to_numpy())]).covered.mean().unstack()
        print(f"\nCoverage in each fifth of the predictions:\n{by_fifth.round(3)}")
        print(f"Intervals that go below zero: {(table.lower < 0).sum()}")
    if not names:
        print(f"Peak working memory on diamonds: {in_fresh_process(memory):.0f} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
