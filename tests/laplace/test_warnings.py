"""Fits that would mislead say so, and their healthy twins do not: any other warning is an error."""

import numpy as np
import pytest
import torch

import laplacebnn as lb
from tests.problems import blobs, close, plane, randn, small_model, wave

X, Y = plane(100, 2)
SMALL_COLUMN = X * torch.tensor([1e-3, 1.0])


def linear(outputs=1, likelihood=None):
    """With alpha stated, so that a fit takes the rows as they are."""
    return small_model(2, (), outputs, likelihood, alpha=1.0)


def test_outputs_of_unequal_noise_get_a_beta_each():
    y = X + randn(100, 2, seed=5) * torch.tensor([0.05, 0.5])
    residuals = y - torch.cat([X, X[:, :1] ** 0], 1) @ torch.linalg.lstsq(torch.cat([X, X[:, :1] ** 0], 1), y).solution
    for method in (lb.Laplace(), lb.Laplace(structure="auto"), lb.Laplace(structure="kron")):
        close(lb.fit(linear(2), (X, y), method).beta * residuals.square().sum(0) / 97, [1, 1], 0.01)


@pytest.mark.parametrize(
    ("likelihood", "method"),
    [(lb.Gaussian(10.0), None), (None, lb.Laplace(structure=lb.LowRank(6)))],
)
def test_outputs_of_unequal_noise_that_share_a_beta_are_told_to_take_one_each(likelihood, method):
    y = X + randn(100, 2, seed=5) * torch.tensor([0.05, 0.5])
    with pytest.warns(lb.FitWarning, match="one beta per output"):
        assert isinstance(lb.fit(linear(2, likelihood), (X, y), method).beta, float)
    lb.fit(linear(2, likelihood), (X, X + 0.3 * randn(100, 2, seed=5)), method)


def test_a_column_in_small_units_is_noticed_only_if_it_matters():
    with pytest.warns(lb.FitWarning, match="Column 0 .* Standardise"):
        lb.fit(linear(), (SMALL_COLUMN, Y))
    lb.fit(linear(), (SMALL_COLUMN, X[:, 1:] + 0.3 * randn(100, 1, seed=5)))
    x, labels = blobs(200, classes=4)
    with pytest.warns(lb.FitWarning, match="Column 0"):
        lb.fit(linear(4, lb.Categorical()), (x * torch.tensor([1e-3, 1.0]), labels))


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.parametrize(
    "method", [lb.Laplace(tune=None), lb.VI(steps=2), lb.SVGD(steps=2), lb.HMC(warmup=0, samples=8)]
)
def test_every_method_notices_one_column_far_from_unit_scale(method):
    x = torch.cat([SMALL_COLUMN, X[:, 1:].square()], 1)
    with pytest.warns(lb.FitWarning, match="x is far from unit scale"):
        lb.fit(small_model(3, (1,), alpha=1.0), (x, Y), method)


@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_squares_that_overflow_are_refused_and_the_regressor_follows_the_units(unit):
    with pytest.raises(ValueError, match="y is so far from unit scale"):
        lb.fit(small_model(), (X, unit * Y))
    plain, scaled = (lb.BayesianMLPRegressor((), n_members=1, random_state=0).fit(X, y) for y in (Y, unit * Y))
    close(np.array(scaled.predict(X, return_std=True)) / unit, np.array(plain.predict(X, return_std=True)))
    with pytest.raises(ValueError, match="variance overflows"):
        scaled.predictive(X)


def test_a_gross_outlier_is_told_of_student_t():
    y = Y.clone()
    y[7] = -99
    with pytest.warns(lb.FitWarning, match="outliers.*StudentT"):
        lb.fit(linear(), (X, y))
    lb.fit(linear(likelihood=lb.StudentT()), (X, y))


def test_copied_rows_are_noticed_and_real_replicates_are_not():
    with pytest.warns(lb.FitWarning, match="appears about 3.0 times"):
        lb.fit(linear(), (X.repeat(3, 1), Y.repeat(3, 1)))
    lb.fit(linear(), (X.repeat(3, 1), Y.repeat(3, 1) + 0.3 * randn(300, 1, seed=5)))


def test_a_constant_fit_says_so():
    with pytest.warns(lb.FitWarning, match="fit is a constant"):
        lb.fit(small_model(hidden=2), (X, randn(100, 1, seed=5)))


def episode(start, rows):
    x = start + torch.rand(rows, 1, dtype=torch.float64)
    return x, (3 * x).sin() + 0.1 * torch.randn_like(x)


@pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
def test_an_update_does_not_widen_the_earlier_rows_error_bars(monkeypatch):
    first, second = episode(-2, 40), episode(-1, 40)
    before = lb.fit(small_model(1, (8,)), first)
    after = before.update(second)
    both = tuple(map(torch.cat, zip(first, second)))
    refit = lb.fit(after.model, both, lb.Laplace(optimizer=None, tune=None))
    close(after.predictive(both[0]).epistemic_variance, refit.predictive(both[0]).epistemic_variance, 1e-6)
    close(after.log_evidence, refit.log_evidence)
    monkeypatch.setattr("laplacebnn.laplace.replay.REPLAY_ROWS", 8)  # too few to stand in for the others
    with pytest.warns(lb.FitWarning, match="earlier rows"):
        lb.fit(small_model(1, (8,)), episode(-2, 300)).update(episode(-1, 300))


def test_a_member_predicts_the_target_itself_and_relevance_ranks_by_effect():
    x, _ = wave(150, 3)
    x[:, 1] = x[:, 1].round().clamp(-1, 1)
    y = -(x[:, 0] / 2).exp() + 0.2 * (x[:, 1] == 0) + 0.05 * randn(150, seed=5)
    regressor = lb.BayesianMLPRegressor(5, n_members=1, random_state=0).fit(x, y)
    member = regressor.posteriors_[0].predictive(regressor.standardise(x)).mean[:, 0]
    close(member, (y - y.mean()) / y.std(), 0.1)
    # Shuffling a column of an additive model moves the prediction by sqrt(2) times that column's term.
    expected = [1, float((0.2 * (x[:, 1] == 0)).std() / (x[:, 0] / 2).exp().std()), 0]
    close(list(regressor.relevance_.values()), expected, 0.06)


def test_compare_scores_estimators_in_the_users_units_and_labels():
    regressor = lb.BayesianMLPRegressor((), n_members=1).fit(X, 100 * Y)
    row = lb.compare({"regressor": regressor}, (X, 100 * Y))["regressor"]
    close(row["rmse"], np.sqrt(np.mean((regressor.predict(X) - 100 * Y.numpy()) ** 2)))
    x, indices = blobs(60)
    labels = np.array(["c", "a", "b"])[indices]
    classifier = lb.BayesianMLPClassifier((), n_members=1).fit(x, labels)
    close(lb.compare({"classifier": classifier}, (x, labels))["classifier"]["accuracy"], classifier.score(x, labels))
