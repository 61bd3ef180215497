"""The standard likelihoods, their trials, exposures and intervals, and the error bars of their own parameters."""

import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import optimize, special, stats

import laplacebnn as lb
from tests.problems import close

AS_GIVEN = lb.Laplace(optimizer=None, tune=None)


def line(x, a, b):
    return a + b * x


def slope(x, b):
    return b * x


def curve(likelihood):
    if isinstance(likelihood, lb.Ordinal):
        return lb.curve(slope, {"b": 0.0}, likelihood)
    return lb.curve(line, {"a": 0.0, "b": 0.0}, likelihood)


class WithZeros:
    """A scipy distribution with further zeros."""

    def __init__(self, inner, share):
        self.inner, self.share = inner, share

    def cdf(self, y):
        return self.share * (y >= 0) + (1 - self.share) * self.inner.cdf(y)

    def pdf(self, y):
        return np.where(y == 0, self.share, (1 - self.share) * self.inner.pdf(y))

    def rvs(self, random_state):
        draws = self.inner.rvs(random_state=random_state)
        return draws * (random_state.random(len(draws)) > self.share)


class Ratings:
    cuts = np.array([-np.inf, -1.0, 0.2, 1.5, np.inf])

    def __init__(self, f):
        self.f = f

    def cdf(self, y):
        return special.expit(self.cuts[np.clip(y + 1, 0, 4).astype(int)] - self.f)

    def rvs(self, random_state):
        return self.cuts.searchsorted(random_state.logistic(self.f)) - 1


def negative_binomial(mean):
    return stats.nbinom(2, 2 / (2 + mean))


#: Each likelihood, scipy's distribution at the outputs f, what is known of the rows, and whether the targets are whole.
KINDS = {
    "Binomial": (lb.Binomial(), lambda f: stats.binom(7, special.expit(f)), {"trials": 7}, True),
    "Poisson": (lb.Poisson(), lambda f: stats.poisson(2.5 * np.exp(f)), {"exposure": 2.5}, True),
    "NegativeBinomial": (lb.NegativeBinomial(2.0), lambda f: negative_binomial(3 * np.exp(f)), {"exposure": 3}, True),
    "Gamma": (lb.Gamma(3.0), lambda f: stats.gamma(3, scale=np.exp(f) / 3), {}, False),
    "Weibull": (lb.Weibull(1.5), lambda f: stats.weibull_min(1.5, scale=np.exp(f)), {}, False),
    "Beta": (lb.Beta(8.0), lambda f: stats.beta(8 * special.expit(f), 8 * special.expit(-f)), {}, False),
    "Ordinal": (lb.Ordinal(4, (-1.0, 0.2, 1.5)), Ratings, {}, True),
    "zeros": (
        lb.ZeroInflated(lb.Poisson(), 0.3),
        lambda f: WithZeros(stats.poisson(3 * np.exp(f)), 0.3),
        {"exposure": 3},
        True,
    ),
    "hurdle": (
        lb.ZeroInflated(lb.LogNormal(4.0), 0.3),
        lambda f: WithZeros(stats.lognorm(0.5, scale=np.exp(f)), 0.3),
        {},
        False,
    ),
    "Gaussian": (lb.Gaussian(4.0), lambda f: stats.norm(f, 0.5), {}, False),
    "LogNormal": (lb.LogNormal(4.0), lambda f: stats.lognorm(0.5, scale=np.exp(f)), {}, False),
}


def simulated(name, rows=150, seed=0):
    _, law, known, _ = KINDS[name]
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    return x, law(0.5 * x).rvs(random_state=random).astype(float), known


@pytest.mark.parametrize("name", KINDS)
def test_values_limits_and_intervals_have_scipys_terms(name):
    likelihood, law, known, is_whole = KINDS[name]
    x, y, _ = simulated(name, 16)
    kind = np.arange(16) % 4
    upper = y + (kind == 3) * (1 if is_whole else 0.3)
    targets = lb.Targets(y, left_censored=kind == 1, right_censored=kind == 2, upper=upper, **known)

    def terms(f):
        cdf = law(f).cdf
        below = cdf(y - (1 if is_whole else 1e-200))
        return np.log(
            np.choose(kind, [cdf(y) - below if is_whole else law(f).pdf(y), cdf(y), 1 - below, cdf(upper) - below])
        )

    # Each row has a weight of its own, with a standard normal prior.
    model = lb.Model(torch.nn.Linear(16, 1, bias=False).double(), likelihood).replace(weights=torch.tensor(x / 2))
    data = (torch.eye(16), targets)
    close(lb.fit(model, data, AS_GIVEN).history[-1].error, x @ x / 8 - terms(x / 2).sum())
    post = lb.fit(model, data, lb.Laplace(tune=None))
    f = post.model.weights.numpy()
    close((terms(f + 1e-5) - terms(f - 1e-5)) / 2e-5, f, 1e-3)
    variances = post.covariance().diagonal().numpy()
    observed = (2 * terms(f) - terms(f + 1e-3) - terms(f - 1e-3)) / 1e-6
    close((1 / variances - 1)[kind > 0], observed.clip(min=0)[kind > 0], 1e-4)
    nodes, weights = np.polynomial.hermite_e.hermegauss(61)
    with np.errstate(all="ignore"):
        expected = sum(w * np.exp(terms(f + z * variances**0.5)) for z, w in zip(nodes, weights / weights.sum()))
    close(post.predictive(torch.eye(16)).log_prob(targets), np.log(expected), 2e-3)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.filterwarnings("error::laplacebnn.FitWarning")
def test_a_predictions_draws_moments_and_cdf_agree_and_survive_a_file(name, tmp_path):
    x, y, known = simulated(name, 60)
    model = lb.Model(lb.mlp(1, (), 1, seed=0), KINDS[name][0])
    post = lb.fit(model, (x, lb.Targets(y, **known)))
    assert post.converged
    predictive = post.predictive([-1.0, 2.0], **known)
    draws = predictive.sample(20_000, seed=0).double()
    close(draws.mean(0), predictive.mean, 0.04)
    close(draws.std(0), predictive.std, 0.06)
    for value in (-1.0, 0.0, 0.6, 2.0, 1e3):
        assert ((draws <= value).double().mean(0) - predictive.cdf(value)).abs().max() < 0.015
    assert (predictive.cdf(predictive.quantile(0.2)) > 0.199).all()
    close(pickle.loads(pickle.dumps(predictive)).std, predictive.std, 1e-12)
    lb.save(post, tmp_path / "file")
    loaded = lb.load(tmp_path / "file")
    close(loaded.predictive([-1.0, 2.0], **known).std, predictive.std, 1e-12)
    assert repr(loaded.hyperparameters()) == repr(post.hyperparameters())


R_MODELS = {
    "menarche": lb.Binomial(),
    "insurance": lb.Poisson(),
    "lung": lb.Weibull(),
    "wine": lb.Ordinal(5),
    "ozone": lb.Gamma(),
    "swiss": lb.Beta(),
    "salamanders": lb.ZeroInflated(lb.Poisson()),
}


@pytest.mark.parametrize("name", R_MODELS)
@pytest.mark.filterwarnings("ignore:The counts are overdispersed")
def test_real_data_give_rs_estimates(name, data_folder):
    entry = json.loads((data_folder / "r_models.json").read_text())[name]
    data = {key: np.array(column, dtype=float) for key, column in entry["data"].items()}
    limits = data["event"] == 0 if "event" in data else None
    y = lb.Targets(data["y"], trials=data.get("trials"), exposure=data.get("exposure"), right_censored=limits)
    post = lb.fit(curve(R_MODELS[name]), (data["x"], y))
    assert post.converged
    for key, row in post.parameters().items():
        assert abs(row["estimate"] - entry["estimate"][key]) < entry["std"][key] / 4
        assert 0.9 < row["std"] / entry["std"][key] < 1.25
    found = {key: row["estimate"] for key, row in post.hyperparameters().items()}
    assert found == pytest.approx(entry["hyperparameters"] or {}, rel=0.15)


def censored(name, share, rows, seed=0):
    x, y, _ = simulated(name, rows, seed)
    limit = np.quantile(simulated(name, 20_000, 99)[1], 1 - share)
    return x, y.clip(max=limit), y > limit


@pytest.mark.parametrize("name", ["Weibull", "LogNormal"])
def test_heavy_censoring_gives_the_error_bars_of_the_joint_hessian(name):
    x, y, running = censored(name, 0.9, 2000)
    own = "shape" if name == "Weibull" else "noise"

    def error(point):
        scale = np.exp(point[0] + point[1] * x)
        law = (stats.weibull_min if name == "Weibull" else stats.lognorm)(point[2], scale=scale)
        return -np.where(running, law.logsf(y), law.logpdf(y)).sum()

    mode = optimize.minimize(error, [0, 0.5, 1], method="Nelder-Mead").x
    steps = 1e-3 * np.eye(3)
    hessian = [
        [error(mode + u + v) - error(mode + u - v) - error(mode - u + v) + error(mode - u - v) for u in steps]
        for v in steps
    ]
    covariance = np.linalg.inv(np.array(hessian) / 4e-6)
    data = (x, lb.Targets(y, right_censored=running))
    post = lb.fit(curve(KINDS[name][0]), data)
    assert len(post.history) < 20
    found = [post.parameters()["a"]["std"], post.parameters()["b"]["std"], post.hyperparameters()[own]["std"]]
    assert found == pytest.approx(covariance.diagonal() ** 0.5, rel=0.04)
    product = post.derived((lambda a, shape: a + shape) if own == "shape" else (lambda a, noise: a + noise))
    assert product["std"] == pytest.approx((covariance[::2, ::2].sum()) ** 0.5, rel=0.05)
    assert float(post.predictive([0.0]).output_variance) == pytest.approx(covariance[0, 0], rel=0.08)

    network = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0), KINDS[name][0]), data)
    weights = network.covariance()
    assert weights.diagonal().flip(0).sqrt().tolist() == pytest.approx(found[:2], rel=0.1)
    close(torch.cov(network.sample(50_000, seed=0).T) / weights, torch.ones(2, 2), 0.05)
    draws = network.sample(3, seed=0)
    close(network.log_prob(draws), stats.multivariate_normal(network.model.weights, weights).logpdf(draws))


def test_a_bias_beside_the_cuts_does_not_widen_a_prediction():
    x, y, _ = simulated("Ordinal", 300)
    formula = lb.fit(curve(lb.Ordinal(4)), (x + 2000, y)).predictive([1999.0, 2001.0])
    network = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0), lb.Ordinal(4)), (x, y)).predictive([-1.0, 1.0])
    close(network.probs, formula.probs, 0.02)
    close(network.epistemic_variance / formula.epistemic_variance, torch.ones(2, 1), 0.15)
    with pytest.warns(lb.FitWarning, match="intercept beside Ordinal's cuts"):
        lb.fit(lb.curve(line, {"a": 0.0, "b": 0.0}, lb.Ordinal(4)), (x, y))


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.integers(5, 30), st.floats(0.5, 0.99))
def test_the_noise_of_a_line_has_the_chi_square_interval(rows, level):
    x, y, _ = simulated("Gaussian", rows)
    squares = np.polyfit(x, y, 1, full=True)[1][0]
    row = lb.fit(curve(lb.Gaussian()), (x, y)).hyperparameters(level)["noise"]
    close([row["upper"], row["lower"]], np.sqrt(squares / stats.chi2(rows - 2).interval(level)), 1e-6)
    held = lb.fit(curve(lb.Gaussian(4.0)), (x, y), lb.Laplace(tune=None)).hyperparameters()["noise"]
    assert (held["estimate"], held["std"]) == pytest.approx((0.5, 0))


@pytest.mark.filterwarnings("error::laplacebnn.FitWarning")
def test_a_parameter_at_its_limit_has_converged_and_keeps_one_finite_end():
    x, y, _ = simulated("Binomial", 300)
    poisson = lb.fit(curve(lb.Poisson()), (x, y)).parameters()["b"]
    dispersed, inflated = (lb.fit(curve(own), (x, y)) for own in (lb.NegativeBinomial(), lb.ZeroInflated(lb.Poisson())))
    for post in (dispersed, inflated):
        assert post.converged and post.parameters()["b"] == pytest.approx(poisson, rel=0.01)
    dispersion = dispersed.hyperparameters()["dispersion"]
    assert 10 < dispersion["lower"] < 1000 and dispersion["upper"] == np.inf
    zeros = inflated.hyperparameters()["zero_probability"]
    assert zeros["lower"] < 1e-9 and 0.002 < zeros["upper"] < 0.05


def test_censored_rows_of_a_users_likelihood_have_their_observed_curvature():
    class Waiting(lb.Likelihood):
        def distribution(self, output):
            return torch.distributions.Exponential((-output).exp())

    life = np.random.default_rng(0).exponential(2.0, 100)
    y = lb.Targets(life.clip(max=1.0), right_censored=life > 1.0)
    post = lb.fit(lb.curve(slope, {"b": 0.0}, Waiting()), (np.ones(100), y))
    close(post.parameters()["b"]["std"], (life <= 1.0).sum() ** -0.5, 1e-5)


def test_the_unit_of_an_exposure_does_not_matter():
    x, y, _ = simulated("Poisson")
    model = lb.Model(lb.mlp(1, (), 1, seed=0), lb.Poisson())
    years, days = (lb.fit(model, (x, lb.Targets(y, exposure=own))).predictive(x, exposure=own) for own in (2.0, 730.0))
    close(days.std, years.std, 1e-5)


@pytest.mark.parametrize("spread", [0, 1])
def test_only_overdispersed_counts_are_warned_of(spread, recwarn):
    random = np.random.default_rng(0)
    f = spread * random.normal(size=300)
    counts = random.poisson(6 * np.exp(f))
    lb.fit(
        lb.curve(slope, {"b": 1.0}, lb.Poisson()),
        (np.ones(300), lb.Targets(counts.clip(max=7), right_censored=counts >= 7)),
    )
    successes = lb.Targets(random.binomial(20, special.expit(f)), trials=20)
    lb.fit(lb.curve(slope, {"b": 1.0}, lb.Binomial()), (np.ones(300), successes))
    assert sum("overdispersed" in str(own.message) for own in recwarn) == 2 * spread


@pytest.mark.parametrize(
    ("likelihood", "values", "options", "message"),
    [
        (lb.Binomial(), [1, 2, 5, 1], {"trials": 4}, r"more successes than trials at row 2"),
        (lb.Binomial(), [1, 2, 0, 1], {}, r"more successes than trials at row 1.*trials="),
        (lb.Binomial(), [1, 0.5, 0, 1], {"trials": 2}, r"row 1.*share \* trials"),
        (lb.Binomial(), [1, 1, 0, 1], {"trials": [2, 2, 2.5, 2]}, r"trials is negative or fractional at row 2"),
        (lb.Beta(), [0.1, 0.5, 1, 0], {}, r"strictly between 0 and 1.*row 2"),
        (lb.Ordinal(3), [1, 2, 3, 1], {}, r"levels 0 to 2.*row 2"),
        (lb.Ordinal(3), [0, 2, 2, 0], {}, r"No row of y has the level 1"),
        (lb.Gamma(), [1, 0, 3, 1], {}, r"row 1.*ZeroInflated"),
        (lb.Poisson(), [1, 2, 3, 1], {"exposure": [1, 0, 1, 1]}, r"exposure is not above 0 at row 1"),
        (lb.Weibull(), [1, 2, 3, 1], {"upper": [1, 3, 2, 1]}, r"upper is below the value at row 2"),
        (lb.Poisson(), [1, 2, 3, 1], {"trials": 4}, r"trials.*row 0.*Leave trials out"),
        (lb.Gaussian(), [1, 2, 3, 1], {"exposure": 4}, r"exposure.*row 0.*Leave exposure out"),
    ],
)
def test_bad_targets_are_refused_by_name_and_row(likelihood, values, options, message):
    with pytest.raises(ValueError, match=message):
        lb.fit(curve(likelihood), (np.arange(4.0), lb.Targets(values, **options)))


def test_an_interval_with_an_open_end_is_a_limit():
    x, y, _ = simulated("Weibull", 60)
    low, high = np.floor(2 * y) / 2, np.floor(2 * y + 1) / 2
    late = low >= 2
    spelled = lb.Targets(
        np.where(low == 0, high, low), left_censored=low == 0, right_censored=late, upper=np.where(late, low, high)
    )
    ends = lb.Targets(low, upper=np.where(late, np.inf, high))
    first, second = (lb.fit(curve(lb.Weibull()), (x, own)) for own in (spelled, ends))
    close(first.covariance(), second.covariance())


def test_an_estimator_refuses_an_option_that_it_would_ignore():
    x, y, _ = simulated("Gamma", 30)
    with pytest.raises(ValueError, match="estimators do not use exposure"):
        lb.BayesianMLPRegressor().fit(x[:, None], lb.Targets(y, exposure=2))


@pytest.mark.parametrize("name", ["Binomial", "hurdle", "Ordinal", "Weibull"])
@pytest.mark.slow
def test_quantile_residuals_are_standard_normal_and_clear_of_the_legend(name):
    x, y, known = simulated(name, 400)
    limit = np.quantile(y, 0.7, method="lower")
    data = (
        x,
        lb.Targets(y.clip(max=limit), right_censored=y >= limit, **known)
        if name == "Weibull"
        else lb.Targets(y, **known),
    )
    ax = lb.plots.residuals(lb.fit(curve(KINDS[name][0]), data), data, ax=Figure().subplots())
    (points,) = [own for own in ax.lines if own.get_label() == "data"]
    assert len(points.get_ydata()) == 400 and stats.kstest(points.get_ydata(), "norm").pvalue > 0.05
    assert ax.get_legend().get_window_extent().y0 >= ax.get_window_extent().y1 - 1


def test_perfect_separation_is_named(recwarn):
    x = np.arange(10.0)
    lb.fit(curve(lb.Binomial()), (x, lb.Targets(5 * (x > 4), trials=5)))
    assert "separate perfectly" in str(recwarn[0].message)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.parametrize(
    ("name", "share"),
    [(name, 0) for name in list(KINDS)[:9]]
    + [(name, share) for name in ("Weibull", "LogNormal") for share in (0.5, 0.9)],
)
def test_intervals_cover(name, share):
    likelihood, _, known, _ = KINDS[name]
    held = lb.fit(curve(likelihood), (np.arange(4.0), np.full(4, 0.5 if name == "Beta" else 1)), AS_GIVEN)
    truth = {key: row["estimate"] for key, row in held.hyperparameters().items()} | {"a": 0.0, "b": 0.5}
    covered = []
    for seed in range(150):
        x, y, limits = censored(name, share, 200, seed) if share else (*simulated(name, 80, seed)[:2], None)
        post = lb.fit(curve(likelihood), (x, lb.Targets(y, right_censored=limits, **known)))
        rows = {**post.parameters(), **post.hyperparameters()}
        covered += [row["lower"] < truth[key] < row["upper"] for key, row in rows.items()]
    print(name, share, np.mean(covered))
    assert 0.92 <= np.mean(covered) <= 0.98
