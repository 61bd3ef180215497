"""Effects, totals, wrong labels and mixtures, against the truth.

`python -m benchmarks.questions effects` runs one part.
"""

import time
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import statsmodels.api as sm
import torch
from scipy import special, stats
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score

import laplacebnn as lb
from benchmarks.datasets import FOLDERS, uci
from benchmarks.measuring import in_fresh_process, print_chosen_tables, print_header, print_row, with_peak_memory
from laplacebnn.estimators.questions import DISAGREEMENT

TABLES = 100
ROWS = 400
EFFECT = 1.0


def confounded(seed, rows=ROWS):
    """Return X, y and the true features. Age and weight drive both the treatment and y, and two columns are noise.

    The treatment is a dose under an odd seed, and otherwise an arm.
    """
    random = np.random.default_rng(seed)
    age, weight, *others = random.normal(size=(4, rows))
    features = np.column_stack([np.sin(1.5 * age), weight, weight**2])
    pull = features @ [1.0, 0.6, 0.2]
    dose = pull + random.normal(size=rows) if seed % 2 else random.random(rows) < special.expit(pull)
    y = EFFECT * dose + features @ [2.0, 1.0, 0.5] + random.normal(size=rows)
    treatment = dose if seed % 2 else np.where(dose, "drug", "placebo")
    table = pd.DataFrame({"treatment": treatment, "age": age, "weight": weight, "u": others[0], "v": others[1]})
    return table, y, np.column_stack([dose, features])


def regressor(seed):
    return lb.BayesianMLPRegressor(random_state=seed, verbose=False).fit(*confounded(seed)[:2])


def judged(row, truth):
    return {"covered": row["lower"] <= truth <= row["upper"], "error": (row["estimate"] - truth) / row["std"]}


def effects():
    """Other seeds of these tables helped to set `DISAGREEMENT`."""
    rows = []
    for seed in range(1000, 1000 + TABLES):
        x, y, features = confounded(seed)
        model = regressor(seed)
        least = np.ptp(sm.OLS(y, sm.add_constant(features)).fit().conf_int()[1])
        for factor in (DISAGREEMENT, 1):
            with mock.patch("laplacebnn.estimators.questions.DISAGREEMENT", factor):
                row = lb.effect(model, x, "treatment", between=None if seed % 2 else ("placebo", "drug"))
            question = ("slope of a dose" if seed % 2 else "drug against placebo") + f", disagreement times {factor:g}"
            rows.append(judged(row, EFFECT) | {"question": question, "width": (row["upper"] - row["lower"]) / least})
        new_x, new_y, _ = confounded(seed + 10**6, 500)
        rows.append(judged(lb.total(model, new_x), new_y.sum()) | {"question": "total of 500 rows"})
    print_answers(rows)


def print_answers(rows):
    print_header("question", "tables", "coverage", "error in standard errors", "width over least squares'")
    for question, own in pd.DataFrame(rows).groupby("question"):
        width = f"{own.width.mean():.2f}" if "width" in own and own.width.notna().all() else ""
        print_row(
            question, len(own), f"{own.covered.mean():.0%}", f"{own.error.mean():+.2f} ± {own.error.std():.2f}", width
        )


def totals():
    """The total of 500 new rows, by one network on simulated tables, and on random parts of real ones."""
    rows = []
    for seed in range(1001, 1001 + 2 * TABLES, 2):
        (x, y, _), (new_x, new_y, _) = confounded(seed), confounded(seed + 10**6, 500)
        post = lb.fit(lb.Model(lb.mlp(5, 10, 1, seed=seed)), (x, y), progress=False)
        rows.append(judged(lb.total(post, new_x), new_y.sum()) | {"question": "simulated"})
    for name in ("power", "kin8nm", "protein", "wine"):
        x, y, *_ = uci(name, 0)
        for seed in range(TABLES):
            train, new = np.split(np.random.default_rng(seed).permutation(len(y))[: ROWS + 500], [ROWS])
            post = lb.fit(lb.Model(lb.mlp(x.shape[1], 10, 1, seed=seed)), (x[train], y[train]), progress=False)
            rows.append(judged(lb.total(post, x[new]), y[new].sum()) | {"question": name})
    print_answers(rows)


def labels():
    x, clean = load_digits(return_X_y=True)
    print_header("network", "training loss", "leave-one-out loss", "Cook's distance")
    for hidden in ((), 32):
        scores = []
        for seed in range(3):
            random = np.random.default_rng(seed)
            is_wrong = random.random(len(clean)) < 0.1
            y = (clean + is_wrong * random.integers(1, 10, len(clean))) % 10
            model = lb.Model(lb.mlp(64, hidden, 10, seed=seed), lb.Categorical())
            post = lb.fit(model, (x, y), lb.Laplace(structure="kron" if hidden else "full"), progress=False)
            plain = torch.nn.functional.cross_entropy(post.predictive(x).output_mean, torch.tensor(y), reduction="none")
            doubts = plain, -lb.leave_one_out(post, (x, y)).log_prob(y), lb.influence(post, (x, y)).to_frame()["cook"]
            scores.append([average_precision_score(is_wrong, doubt) for doubt in doubts])
        print_row(f"{hidden} units, kron" if hidden else "linear, full", *(f"{own:.4f}" for own in np.mean(scores, 0)))


def mixtures(splits=2, rows=1000):
    print_header("set", "one fit", "the best of the five", "their mixture", "gain over one")
    for name in FOLDERS:
        scores = []
        for split in range(splits):
            x, y, x_test, y_test = uci(name, split)
            kept = np.random.default_rng(0).permutation(len(y))[:rows]
            models = [lb.Model(lb.mlp(x.shape[1], 15, 1, seed=seed)) for seed in range(5)]
            fits = [lb.fit(model, (x[kept], y[kept]), progress=False) for model in models]
            scores.append([own.predictive(x_test).log_prob(y_test).numpy() for own in (*fits, lb.mix(fits))])
        *singles, mixed = np.concatenate(scores, 1)
        gain = mixed - np.mean(singles, 0)
        means = np.mean(singles), np.mean(singles, 1).max(), mixed.mean()
        print_row(name, *(f"{own:.3f}" for own in means), f"{gain.mean():+.4f} ± {stats.sem(gain):.4f}")


def cost(kind, question, rows):
    x, y, _ = confounded(1)
    fitted = regressor(1) if kind == "regressor" else lb.fit(lb.Model(lb.mlp(5, 50, 1, seed=0)), (x, y), progress=False)
    new = confounded(3, rows)[0]
    ask = (lambda own: lb.total(fitted, own)) if question == "total" else (lambda own: lb.effect(fitted, own, "age"))
    ask(x)
    start = time.process_time()
    memory = with_peak_memory(ask, new)[1]
    return f"{time.process_time() - start:.2f} s, {memory:.0f} MiB"


def scaling():
    print_header("fit", "question", "100,000 rows", "1,000,000 rows")
    for kind in ("network", "regressor"):
        for question in ("effect", "total"):
            print_row(kind, question, *(in_fresh_process(cost, kind, question, rows) for rows in (10**5, 10**6)))


def main():
    warnings.simplefilter("ignore", lb.FitWarning)
    print_chosen_tables({part.__name__: part for part in (effects, totals, labels, mixtures, scaling)})


if __name__ == "__main__":
    main()
