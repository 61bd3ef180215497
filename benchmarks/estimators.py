"""The estimators on small real tables, and their time, beside scikit-learn's."""

import warnings

import numpy as np
from sklearn import datasets
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import laplacebnn as lb
from benchmarks.datasets import FOLDERS, SMALL_TABLES, csv_table, small_table
from benchmarks.measuring import mean_seconds, print_header, print_row, time_in_turn
from benchmarks.uci import summary, timed_summaries

SPLITS = 5
BUNDLED = {"iris": "iris", "wine": "wine", "breast cancer": "breast_cancer", "digits": "digits"}
GIVEN = {"Pima": "pima", "Ripley": "ripley_synth"}


def classes(name, split):
    """x, x_test, y, y_test: the set's own split, or else a random fifth held out."""
    if name in GIVEN:
        train, test = (csv_table(f"{GIVEN[name]}_{part}") for part in ("train", "test"))
        return train[:, :-1], test[:, :-1], train[:, -1], test[:, -1]
    x, y = getattr(datasets, f"load_{BUNDLED[name]}")(return_X_y=True)
    return train_test_split(x, y, test_size=0.2, random_state=split, stratify=y)


def classifier(case):
    """Return the fitted model and its test NLL."""
    seed, (x, x_test, y, y_test) = case
    model = lb.BayesianMLPClassifier(random_state=seed, verbose=False).fit(x, y)
    return model, log_loss(y_test, model.predict_proba(x_test))


def logistic(case):
    """Return the fitted model and its test NLL. It chooses its penalty by that score, and not by accuracy."""
    _, (x, x_test, y, y_test) = case
    model = make_pipeline(StandardScaler(), LogisticRegressionCV(max_iter=1000, scoring="neg_log_loss")).fit(x, y)
    return model, log_loss(y_test, model.predict_proba(x_test))


def far_aurocs(model, case):
    """Return how well the entropy and the mutual information tell test rows from inputs far from the data."""
    seed, (x, x_test, _, _) = case
    near = x_test[:100]
    far = x.mean(0) + 10 * x.std(0) * np.random.default_rng(seed).normal(size=near.shape)
    both = model.predictive(np.concatenate([near, far]))
    is_far = np.arange(2 * len(far)) >= len(far)
    return [roc_auc_score(is_far, doubt) for doubt in (both.entropy(), both.mutual_information())]


def print_classification(name):
    cases = [(split, classes(name, split)) for split in range(SPLITS)]
    timings = time_in_turn({"ours": classifier, "peer": logistic}, cases, repeats=1)
    losses = (f"{np.mean([timing.result[1] for timing in side]):.3f}" for side in timings.values())
    seconds = map(mean_seconds, timings.values())
    aurocs = np.mean([far_aurocs(timing.result[0], case) for timing, case in zip(timings["ours"], cases)], 0)
    print_row(name, *losses, *(f"{value:.2f}" for value in (*seconds, *aurocs)))


def main():
    warnings.simplefilter("ignore")
    print_header("table", "test NLL", "LogisticRegressionCV", "seconds", "its seconds", "entropy", "mutual information")
    for name in (*BUNDLED, *GIVEN):
        print_classification(name)
    print()
    print_header("table", "regressor", "ridge", "Gaussian process", "coverage")
    for name in (name for name in SMALL_TABLES if name not in FOLDERS):
        methods = ("regressor", "ridge", "process")
        means = np.mean([[summary(method, small_table(name, k)) for method in methods] for k in range(SPLITS)], 0)
        print_row(name, *(f"{value:.2f}" for value in means[:, 0]), f"{means[0, 2]:.1%}")
    print()
    print_header("1,000 rows of Friedman's 10 columns", "seconds", "log-likelihood")
    x, y = datasets.make_friedman1(2000, noise=1.0, random_state=0)
    split = x[:1000], y[:1000], x[1000:], y[1000:]
    for method, [timing] in timed_summaries(("regressor", "process"), [split]).items():
        print_row(method, f"{timing.seconds:.1f}", f"{timing.result[0]:.2f}")


if __name__ == "__main__":
    main()
