import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate
from sklearn.datasets import load_iris
from sklearn.metrics import log_loss, r2_score
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator, parametrize_with_checks

import laplacebnn as lb
from laplacebnn.estimators.members import choose_method
from tests.problems import close, small_model, wave

pytestmark = pytest.mark.xdist_group("estimators")
X, Y = (part.numpy() for part in wave(80, 3))
Y = Y[:, 0]
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
doubtful = pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")


def regressor(**options):
    return lb.BayesianMLPRegressor(**{"hidden": 5, "n_members": 1, "random_state": 0, **options})


def classifier(**options):
    return lb.BayesianMLPClassifier(**{"hidden": 5, "n_members": 1, "random_state": 0, **options})


@pytest.fixture(scope="module")
def fitted():
    return regressor().fit(FRAME, Y)


@pytest.fixture
def short_search(monkeypatch):
    """Stop each fit after a few rounds, for tests of the interface that fit many times."""
    short = lb.Laplace(optimizer=lb.CG(max_steps=1), tune=lb.Evidence(max_rounds=4))
    monkeypatch.setattr("laplacebnn.estimators.evidence.choose_method", lambda *_, **__: short)


@doubtful
@pytest.mark.usefixtures("short_search")
@parametrize_with_checks([regressor(hidden=3), classifier(hidden=3)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@doubtful
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BayesianMLPRegressor", "BayesianMLPClassifier"])
def test_scikit_learns_checks_on_the_defaults(kind):
    assert {result["status"] for result in check_estimator(getattr(lb, kind)())} <= {"passed", "skipped"}


SCALES = st.sampled_from([1e-9, -3.7, 1e12])


@settings(max_examples=5)
@given(column=SCALES, target=SCALES, shift=st.sampled_from([0, -20.5, 1e3]))
def test_units_change_the_predictions_only_by_their_map(fitted, column, target, shift):
    moved = (FRAME + np.array([shift, 0, 1])) * [column, 1, 2]
    other = regressor().fit(moved, (Y + shift) * target)
    (mean, std), found = fitted.predict(FRAME, return_std=True), other.predict(moved, return_std=True)
    close(found[0] / target - shift, mean)
    close(found[1] / abs(target), std)
    close(
        other.predictive(moved).log_prob((Y + shift) * target),
        fitted.predictive(FRAME).log_prob(Y) - np.log(abs(target)),
    )


def test_the_committee_is_the_mixture_of_its_members():
    targets = np.stack([10 * Y + 3, -X[:, 1] + 0.5 * Y[::-1]], 1)
    committee = regressor(n_members=3, calibrate=False).fit(X, targets)
    members = [post.predictive(committee.standardise(X)) for post in committee.posteriors_]
    means, variances = (torch.stack([getattr(m, name) for m in members]) for name in ("mean", "variance"))
    close(
        committee.predict(X, return_std=True)[1],
        (variances.mean(0) + means.var(0, correction=0)).sqrt().numpy() * targets.std(0),
    )
    assert committee.score(X, targets) > 0.85 and len(committee.posteriors_) == 3


def test_the_calibrated_density_has_the_reported_moments(fitted):
    grid = np.linspace(-6, 6, 20_001)
    density = fitted.predictive(FRAME.iloc[[0] * len(grid)]).log_prob(grid).exp().numpy()
    mean, std = fitted.predict(FRAME[:1], return_std=True)
    close([integrate.trapezoid(density * power, grid) for power in (1, grid)], [1, mean[0]], 1e-4)
    close(integrate.trapezoid(density * (grid - mean) ** 2, grid) ** 0.5, std[0], 0.03)


@pytest.mark.slow
def test_the_defaults_on_new_rows():
    """One training set's noise is off by 6% by chance, so the coverage is averaged over three."""
    (x_new, y_new), coverages = wave(1000, 3, seed=1), []
    for x, y in (wave(150, 3, seed=seed) for seed in (0, 2, 3)):
        frame, new_frame = (pd.DataFrame(rows.numpy(), columns=list("abc")) for rows in (x, x_new))
        model = lb.BayesianMLPRegressor(random_state=0).fit(frame, 100 * y[:, 0])
        predictive = model.predictive(new_frame)
        lower, upper = predictive.interval(0.95)
        coverages.append(((lower < 100 * y_new) & (100 * y_new < upper)).double().mean())
        assert predictive.log_prob(100 * y_new).mean() + np.log(100) > 0.7
        assert model.relevance_["a"] == 1 and max(model.relevance_["b"], model.relevance_["c"]) < 0.1
    assert 0.93 < np.mean(coverages) < 0.97


@pytest.mark.slow
def test_the_classifier_on_iris_and_far_from_it():
    iris = load_iris()
    losses = []
    for seed in range(2):  # the loss on 38 rows varies threefold from split to split
        x, x_new, y, y_new = train_test_split(iris.data, iris.target_names[iris.target], random_state=seed)
        model = lb.BayesianMLPClassifier(random_state=0).fit(x, y)
        losses.append(log_loss(y_new, model.predict_proba(x_new)))
    assert np.mean(losses) < 0.11 and set(model.predict(x_new)) == set(y)
    far = x.mean(0) + 10 * x.std(0) * np.random.default_rng(0).normal(size=(200, 4))
    assert model.predictive(far).mutual_information().mean() > 2 * model.predictive(x_new).mutual_information().mean()


@pytest.mark.slow
def test_two_processes_give_the_same_committee():
    one, two = (regressor(n_members=2, n_jobs=jobs).fit(X, Y).predict(X) for jobs in (1, 2))
    close(two, one, 1e-6)


def test_score_leaves_out_what_was_not_measured(fitted):
    spoiled = lb.Targets(np.where(Y > 0.5, 9, Y), weight=Y > -0.5, right_censored=Y > 0.5)
    close(fitted.score(FRAME, spoiled), r2_score(Y[abs(Y) < 0.5], fitted.predict(FRAME)[abs(Y) < 0.5]))


def test_a_masked_cell_is_a_hole():
    masked = np.ma.masked_where(np.eye(80, 3), X)
    close(regressor().fit(masked, Y).predict(masked), regressor().fit(masked.filled(np.nan), Y).predict(masked))


def test_pipelines_and_pickle(fitted):
    assert cross_val_score(make_pipeline(StandardScaler(), regressor()), X, Y, cv=2).min() > 0.8
    assert (pickle.loads(pickle.dumps(fitted)).predict(FRAME) == fitted.predict(FRAME)).all()


@doubtful
@pytest.mark.usefixtures("short_search")
def test_every_container_gives_the_same_fit():
    frame = FRAME.assign(b=FRAME.b > 0, c=(10 * FRAME.c).round().astype(int))
    clean, labels = frame.to_numpy(float), np.where(Y > 0, "yes", "no")
    expected = regressor().fit(clean, Y).predict(clean), classifier().fit(clean, labels).predict_proba(clean)
    polar = pl.DataFrame({name: column.to_numpy() for name, column in frame.items()})
    for table, series in (
        (frame, pd.Series),
        (frame.convert_dtypes(), pd.array),
        (polar, pl.Series),
        (clean.tolist(), list),
    ):
        assert (regressor().fit(table, series(Y)).predict(table) == expected[0]).all()
        assert (classifier().fit(table, series(labels.tolist())).predict_proba(table) == expected[1]).all()


def test_constant_and_duplicate_columns():
    frame = FRAME.assign(b=0.1, c=FRAME.a)
    model = regressor().fit(frame, Y)
    assert model.score(frame, Y) > 0.95 and model.relevance_["b"] == 0
    assert (model.predict(frame.assign(b=7.0)) == model.predict(frame)).all()


def test_a_constant_target_warns():
    with pytest.warns(lb.FitWarning, match="constant"):
        close(regressor().fit(X, np.full(80, 4.2)).predict(X), np.full(80, 4.2))


@doubtful
def test_a_class_with_one_row_and_more_columns_than_rows():
    x = np.random.default_rng(0).normal(size=(20, 60))
    probs = classifier().fit(x, [7] + [0, 1] * 9 + [0]).predict_proba(-x[::-1])
    assert probs.shape == (20, 3) and (probs > 0.01).all()
    new = np.random.default_rng(1).normal(size=(200, 60))
    mean, std = regressor(n_members=3).fit(x, x[:, :20].sum(1)).predict(new, return_std=True)
    assert 0.5 < ((new[:, :20].sum(1) - mean) / std).std() < 1.5


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (FRAME.assign(b=FRAME.b.mask(FRAME.index == 3, np.inf)), r"Column 'b' of X holds infinity at row 3"),
        (FRAME.assign(b=[f"{row},5" for row in range(80)]), r"Column 'b' .*'0,5'"),
        (FRAME.assign(b=[*range(79), "n/a"]).to_numpy(), r"Column 'x1' .*'n/a'"),
        (FRAME.assign(c=[f"3/{row % 9 + 1}/2020" for row in range(80)]), r"Column 'c' .*'3/1/2020'"),
        (FRAME.set_axis(["a", "b", "b"], axis=1), r"2 columns named 'b'"),
        (FRAME.set_axis(["a", None, "c"], axis=1), r"Column 1 of X.*no name"),
    ],
)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_bad_columns_are_named_and_leave_the_fit(fitted, table, message):
    before = fitted.predict(FRAME)
    for call in (fitted.predict, lambda table: fitted.fit(table, Y), lambda table: classifier().fit(table, Y > 0)):
        with pytest.raises(ValueError, match=message):
            call(table)
    assert (fitted.predict(FRAME) == before).all()


def test_changed_columns_and_missing_labels_are_named(fitted):
    assert (fitted.predict(FRAME[["a", "c", "b"]]) == fitted.predict(FRAME)).all()
    with pytest.raises(ValueError, match=r"NaN.*row 2, column 'yield'.*Targets"):
        regressor().fit(X, pd.Series(Y, name="yield").mask(FRAME.index == 2))
    with pytest.raises(ValueError, match=r"new columns \['B'\] and lacks the columns \['b'\]"):
        fitted.predict(FRAME.rename(columns={"b": "B"}))
    with pytest.raises(ValueError, match=r"missing label\) at row 1"):
        classifier().fit(X, pd.Series(["a", None] * 40))


@pytest.mark.parametrize(
    ("rows", "columns", "structure"),
    [(1000, 10, "full"), (100, 5000, "full"), (5000, 200, "kron"), (5000, 9000, "diag")],
)
def test_the_structure_follows_the_size(rows, columns, structure):
    assert choose_method(50 * columns + 101, rows, columns, 1, "auto", True).structure == structure


def test_the_evidence_ranks_a_line_and_a_network():
    candidates, data = {"line": small_model(3, ()), "network": small_model(3, 6)}, (X, Y)
    ranking = lb.rank_models(candidates, data)
    assert list(ranking) == ["network", "line"] and ranking.best == "network" and "gamma" in str(ranking)
    line = lb.fit(candidates["line"], data)
    assert (ranking["line"]["log_evidence"], ranking["line"]["gamma"]) == (line.log_evidence, float(line.gamma))
    straight = X, X.sum(1) + 0.3 * np.random.default_rng(0).normal(size=80)
    assert lb.rank_models(candidates, straight).best == "line"
    with pytest.raises(ValueError, match="different tasks"):
        lb.rank_models({"a": small_model(3, ()), "b": small_model(3, (), 1, lb.Bernoulli())}, (X, Y > 0))


def test_a_lone_network_has_relevances_too(fitted):
    assert fitted.relevance_["a"] == 1 and max(fitted.relevance_["b"], fitted.relevance_["c"]) < 0.1
    large = classifier(n_members=None, structure="kron").fit(FRAME, Y > 0)
    assert len(large.posteriors_) == 1 and max(large.relevance_, key=large.relevance_.get) == "a"


def test_useless_columns_turn_every_member_to_ard():
    x, y = (part.numpy() for part in wave(80, 12))
    assert all(len(post.groups) == 15 for post in regressor(n_members=3).fit(x, y).posteriors_)


@pytest.mark.slow
def test_a_costly_table_has_a_budget_and_one_warning(monkeypatch):
    monkeypatch.setattr("laplacebnn.estimators.members.COSTLY", 0)
    x = wave(100)[0].numpy()
    with pytest.warns(lb.ConvergenceWarning, match="stopped at its budget") as caught:
        model = lb.BayesianMLPRegressor(8, n_members=2, random_state=0).fit(x, np.sin(x).sum(1))
    assert len(caught) == 1 and model.score(x, np.sin(x).sum(1)) > 0.999


class OnDevice(torch.Tensor):
    """Like a tensor on an accelerator, it must be asked explicitly to become an array."""

    def __array__(self, *arguments, **options):
        raise TypeError("Use Tensor.cpu() to copy the tensor to host memory first.")


@doubtful
@pytest.mark.usefixtures("short_search")
@pytest.mark.parametrize("labels", [Y > 0, X[:, :2] > 0])
def test_labels_on_a_device(labels):
    expected = classifier().fit(X, labels).score(X, labels)
    for dtype in (torch.int64, torch.bfloat16):
        y = torch.tensor(labels, dtype=dtype).as_subclass(OnDevice)
        assert classifier().fit(X, y).score(X, y, torch.ones(80).as_subclass(OnDevice)) == expected
