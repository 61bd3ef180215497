"""The forms in which users hold what they know of their targets, and the faults that are refused."""

import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.model_selection import train_test_split

import laplacebnn as lb
from tests.problems import AS_GIVEN, blobs, close, plane, randn, small_model, wave

X, Y = plane(12, 2)
WEIGHT = np.array([1, 2, 0, 1, 3, 1] * 2)
SIGMA = np.linspace(0.1, 0.4, 12)
LOW = np.arange(12) % 5 == 0
LINE = small_model(2, ())


def evidence(y, model=LINE, x=X):
    return lb.fit(model, (x, y), AS_GIVEN).log_evidence


def spoiled(values, value, row=4):
    values = np.asarray(values).astype(float)
    values[row] = value
    return values


@pytest.mark.parametrize(
    "convert",
    [
        list,
        torch.tensor,
        pd.Series,
        pl.Series,
        lambda values: pd.Series(values).convert_dtypes(),
        lambda values: pd.DataFrame({"a": values}, index=range(5, 17)),
        lambda values: values[:, None],
        lambda values: values[::-1].copy()[::-1],
        lambda values: values.astype(float),
        np.ma.array,
    ],
)
def test_any_container_gives_the_same_fit(convert):
    arguments = {"values": Y[:, 0].numpy(), "weight": WEIGHT, "sigma": SIGMA, "left_censored": LOW}
    expected = evidence(lb.Targets(**arguments))
    assert expected != evidence(Y)
    close(evidence(lb.Targets(**{name: convert(value) for name, value in arguments.items()})), expected)


def test_missing_values_in_any_spelling():
    expected = evidence(Y[WEIGHT > 0], x=X[WEIGHT > 0])
    holed = np.where(WEIGHT > 0, Y[:, 0], np.nan)
    nullable = pd.Series(holed).astype("Float64")
    for y in (
        np.ma.masked_invalid(holed),
        np.ma.masked_equal(np.nan_to_num(holed, nan=-999), -999),
        lb.Targets(nullable, weight=nullable.notna()),
        lb.Targets(holed, weight=WEIGHT > 0, sigma=0 * holed, right_censored=0 * holed),
    ):
        close(evidence(y), expected)
    assert np.isnan(holed[2])


def test_one_number_serves_every_row():
    close(evidence(lb.Targets(Y, sigma=0.5)), evidence(Y, LINE.replace(beta=1 / 0.35)))
    close(evidence(lb.Targets(Y, weight=1, left_censored=False)), evidence(Y))


def test_float32_and_one_hot_labels():
    x, labels = blobs(12)
    model = lb.Model(lb.mlp(2, 3, 3, dtype=torch.float32, seed=0), lb.Categorical())
    hot = torch.eye(3)[labels].numpy()
    hot[2] = np.nan
    expected = evidence(lb.Targets(labels, weight=np.arange(12) != 2), model, x)
    close(evidence(np.ma.masked_invalid(hot), model, x), expected, 1e-6)


def test_a_float32_network_finds_what_a_float64_one_does():
    x, y = plane(60)
    data = (x, lb.Targets(y.clamp(min=0), sigma=0.2, left_censored=y < 0))
    double, single = (
        lb.fit(lb.Model(lb.mlp(3, (), 1, seed=0).to(dtype)), data) for dtype in (torch.double, torch.float)
    )
    close(single.beta, double.beta, 1e-3)
    assert single.predictive(x).log_prob(data[1]).dtype == torch.float32


def test_scikit_learn_splits_them():
    _, x_test, _, y_test = train_test_split(X.numpy(), lb.Targets(X[:, 0], sigma=X[:, 1].abs()), random_state=0)
    close(y_test.values, x_test[:, 0])
    close(y_test.sigma, abs(x_test[:, 1]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": spoiled(WEIGHT, -1)}, "weight is negative at row 4"),
        ({"weight": spoiled(WEIGHT, np.nan)}, "weight is NaN or infinite at row 4"),
        ({"weight": spoiled(WEIGHT, np.inf)}, "weight is NaN or infinite at row 4"),
        ({"sigma": spoiled(SIGMA, -1)}, "sigma is negative at row 4"),
        ({"sigma": spoiled(SIGMA, np.nan)}, "sigma is NaN or infinite at row 4"),
        ({"sigma": spoiled(SIGMA, np.inf), "weight": WEIGHT}, "sigma is NaN or infinite at row 4"),
        ({"values": spoiled(Y[:, 0], np.nan), "weight": WEIGHT}, "values holds NaN .* row 4"),
        ({"weight": WEIGHT[:5]}, r"weight has shape \(5,\)"),
        ({"values": X, "sigma": [0.1, 0.2]}, r"sigma has shape \(2,\)"),
        ({"left_censored": LOW, "right_censored": np.arange(12) > 3}, "left_censored and right_censored .* row 5"),
        ({"left_censored": SIGMA}, "left_censored must be true or false.* row 0"),
        ({"right_censored": 0}, "right_censored must be true or false.*not the limit"),
        ({"weight": ["a"] * 12}, "weight holds text"),
        (
            {"values": pd.Series(SIGMA), "weight": pd.Series(WEIGHT).sample(frac=1, random_state=0)},
            "weight and values have different indexes, first at row 0",
        ),
    ],
)
def test_bad_arguments_are_refused_by_name_and_row(arguments, message):
    with pytest.raises(ValueError, match=message):
        lb.Targets(**{"values": Y} | arguments)


class Joint(lb.Likelihood):
    def distribution(self, output):
        return torch.distributions.Independent(torch.distributions.Normal(output, 1.0), 1)


class Cumulative(lb.Likelihood):
    def distribution(self, output):
        return torch.distributions.Normal(output.cumsum(1), 1.0)


class NoCdf(lb.Likelihood):
    def distribution(self, output):
        return torch.distributions.StudentT(3.0, output)


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (lb.Gaussian(), spoiled(Y, np.nan), "NaN.* row 4.*lb.Targets"),
        (lb.Gaussian(), lb.Targets(Y, weight=0), "weight is 0 for every target"),
        (lb.Poisson(), lb.Targets(WEIGHT, sigma=SIGMA), "sigma .* Poisson has no noise"),
        (lb.Bernoulli(), lb.Targets(LOW, sigma=SIGMA), "sigma .* Bernoulli has no noise"),
        (lb.Bernoulli(), lb.Targets(LOW, left_censored=LOW), "left_censored .* Bernoulli"),
        (NoCdf(), lb.Targets(Y, left_censored=LOW), "need a cdf"),
        (lb.Gaussian(math.inf), Y, "row 0 has no sigma"),
        (lb.Gaussian(math.inf), lb.Targets(Y, sigma=spoiled(SIGMA, 0)), "row 4 has no sigma"),
        (Joint(), lb.Targets(X, weight=X > 0), "one weight for each row"),
        (Cumulative(), lb.Targets(X, weight=X > 0), "one weight for each row"),
        (lb.LogNormal(), WEIGHT, "above 0"),
        (lb.NegativeBinomial(), SIGMA, "must be counts"),
    ],
)
@pytest.mark.parametrize("method", [lb.Laplace(), AS_GIVEN, lb.HMC()], ids=["search", "given", "hmc"])
def test_targets_that_do_not_suit_the_fit_are_refused(likelihood, y, message, method):
    with pytest.raises(ValueError, match=message):
        lb.fit(small_model(2, (), y.shape[-1] if len(y.shape) > 1 else 1, likelihood), (X, y), method)


def test_a_frame_in_another_order_than_its_targets_is_refused():
    frame = pd.DataFrame(X.numpy())
    with pytest.raises(ValueError, match="different indexes"):
        evidence(lb.Targets(pd.Series(SIGMA), sigma=0.1), x=frame[::-1])


def test_weights_that_sum_to_one_are_refused_by_a_fit_and_not_by_a_score():
    normalised = (X, lb.Targets(Y, weight=1 / 12))
    with pytest.raises(ValueError, match=r"add up to 1\..*mean of 1.*sigma"):
        lb.fit(LINE, normalised, lb.Laplace(tune=None))
    posteriors = {"line": lb.fit(LINE, (X, Y), lb.Laplace(tune=None))}
    plain, weighted = (lb.compare(posteriors, data)["line"]["log_likelihood"] for data in ((X, Y), normalised))
    assert weighted == pytest.approx(plain)


def test_other_small_weights_are_warned_of():
    with pytest.warns(lb.FitWarning, match="add up to 2.*sigma") as caught:
        lb.fit(LINE, (X, lb.Targets(Y, weight=1 / 6)), lb.Laplace(tune=None))
    assert len(caught) == 1


def test_options_that_name_no_parameter_or_no_number_are_refused():
    with pytest.raises(ValueError, match="dispersion"):
        lb.Evidence(fixed="dispersoin")
    with pytest.raises(ValueError, match="dispersion must be a positive"):
        lb.NegativeBinomial(0)
    with pytest.raises(ValueError, match="beta must be a positive, finite"):
        lb.StudentT(math.inf)


def posteriors():
    x, y = wave(40)
    measured = lb.Targets(y.clamp(max=0.8), weight=1 + (x[:, 1] > 0), sigma=0.05, right_censored=y > 0.8)
    return {
        "measured": (lb.Gaussian(), measured),
        "no scatter": (lb.Gaussian(math.inf), lb.Targets(y, sigma=0.1)),
        "Student-t": (lb.StudentT(), lb.Targets(y, weight=2)),
        "LogNormal": (lb.LogNormal(), y.exp()),
        "NegativeBinomial": (lb.NegativeBinomial(), (2 + y + randn(40, 1, seed=3) / 2).exp().round()),
    }


@pytest.mark.parametrize("name", posteriors())
def test_a_saved_posterior_predicts_alike_and_with_its_rows_updates_alike(name, tmp_path):
    likelihood, y = posteriors()[name]
    x = wave(40)[0]
    post = lb.fit(small_model(2, (3,), 1, likelihood), (x[:30], y[:30]))
    lb.save(post, tmp_path / "post", rows=True)
    loaded = lb.load(tmp_path / "post")
    for other in (loaded, pickle.loads(pickle.dumps(post))):
        assert repr(other) == repr(post)
        close(other.predictive(x).log_prob(y), post.predictive(x).log_prob(y))
    close(loaded.update((x[30:], y[30:])).log_evidence, post.update((x[30:], y[30:])).log_evidence)


@pytest.mark.parametrize(("name", "parameter"), [("measured", "beta"), ("NegativeBinomial", "dispersion")])
def test_without_its_rows_a_posterior_tunes_only_what_has_a_formula(name, parameter):
    likelihood, y = posteriors()[name]
    post = pickle.loads(pickle.dumps(lb.fit(small_model(2, (), 1, likelihood), (wave(40)[0], y))))
    with pytest.raises(ValueError, match=f"training rows.*fixed=.'{parameter}'"):
        lb.tune(post)
    close(lb.tune(post, lb.Evidence(fixed=parameter)).alpha, post.alpha, 1e-6)


def test_validation_rows_choose_the_scatter_beyond_sigma():
    x, y = plane(400)
    sigma = randn(400, seed=8).abs() / 3
    y = lb.Targets(y[:, 0] + sigma * randn(400, seed=9), sigma=sigma)
    post = lb.fit(small_model(3, ()).replace(beta=500.0), (x[:100], y[:100]), lb.Laplace(tune=None))
    tuned = lb.tune(post, validation=(x[100:], y[100:]))
    assert float(tuned.predictive(x).aleatoric_variance.mean()) == pytest.approx(0.09, rel=0.3)
    close(tuned.log_evidence, lb.fit(tuned.model, (x[:100], y[:100]), AS_GIVEN).log_evidence)
    assert lb.tune(tuned, leave_one_out=(x[:100], y[:100])).calibration.spread > 0


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.parametrize("name", posteriors())
@pytest.mark.parametrize(
    "method",
    [
        lb.Laplace(optimizer=lb.Adam(steps=10, max_steps=2, batch_size=16), tune=lb.Evidence(max_rounds=3)),
        lb.Laplace(optimizer=lb.LBFGS(max_steps=2), structure="kron", tune=lb.Evidence(max_rounds=3)),
        lb.Laplace(optimizer=lb.CG(max_steps=2), structure=lb.LowRank(4), tune=lb.Evidence(keep="last", max_rounds=3)),
        lb.Laplace(optimizer=lb.CG(max_steps=2), curvature="exact", tune=lb.Evidence(max_rounds=3)),
        lb.Laplace(optimizer=lb.CG(max_steps=2), curvature="empirical_fisher", tune=lb.Evidence(max_rounds=3)),
        lb.VI(steps=10),
        lb.SVGD(4, steps=10),
        lb.HMC(warmup=5, samples=8, max_leapfrog=4),
    ],
    ids=["adam", "lbfgs", "low rank", "exact", "empirical", "vi", "svgd", "hmc"],
)
def test_every_method_takes_every_kind_of_target(name, method):
    likelihood, y = posteriors()[name]
    x = wave(40)[0]
    scores = lb.compare({"fit": lb.fit(small_model(2, (3,), 1, likelihood, groups="ard"), (x, y), method)}, (x, y))
    assert all(math.isfinite(scores["fit"][column]) for column in ("log_likelihood", "rmse", "coverage"))


def test_a_band_shows_error_bars_and_limits_and_no_missing_value():
    x = torch.arange(5.0)
    y = lb.Targets(
        pd.Series([0.0, 1, np.nan, 2, 3], name="flux"),
        weight=[1, 1, 0, 1, 1],
        sigma=0.5,
        left_censored=x == 0,
        right_censored=x == 4,
    )
    post = lb.fit(small_model(1, ()), (x, y), AS_GIVEN)
    ax = lb.plots.predictive_band(post, x, data=(x, y))
    drawn = {line.get_label(): line.get_xydata().tolist() for line in ax.lines}
    assert (drawn["data"], drawn["at most"], drawn["at least"]) == ([[1, 1], [3, 2]], [[0, 0]], [[4, 3]])
    assert [bar.tolist() for bar in ax.collections[-1].get_segments()] == [[[1, 0.5], [1, 1.5]], [[3, 1.5], [3, 2.5]]]
    assert ax.get_ylabel() == "flux"
    assert lb.plots.calibration(post, (x, y)).lines[0].get_ydata()[-1] > 0.7


def test_the_plots_of_classes_leave_out_missing_labels():
    x, labels = blobs(30)
    y = lb.Targets(labels, weight=labels != 1)
    post = lb.fit(small_model(2, (), 3, lb.Categorical()), (x, y))
    assert [len(line.get_xdata()) for line in lb.plots.class_contours(post, x, y).lines] == [10, 0, 10]
    kept = labels != 1
    curves = [lb.plots.calibration(post, data).lines[0].get_xydata() for data in ((x, y), (x[kept], labels[kept]))]
    close(*curves)
