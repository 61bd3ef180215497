"""The default committee, with its deep members, on made-up raw tables whose truth is known."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats

import laplacebnn as lb
from laplacebnn.estimators.deep_fitting import _chance_share
from laplacebnn.estimators.deep_training import Folds
from laplacebnn.estimators.encoder import Features
from laplacebnn.estimators.rows import distinct_rows
from laplacebnn.estimators.stacking import stacking_weight
from tests.problems import close, randn

pytestmark = pytest.mark.xdist_group("committee")


def table(rows, seed):
    """A frame, the mean of its target, and standard normal noise."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "dose": random.uniform(-2, 2, rows),
            "site": random.choice(["north", "south", "west"], rows),
            "junk": random.normal(size=rows),
        }
    )
    return frame, np.sin(2 * frame.dose) + (frame.site == "west"), random.normal(size=rows)


FRAME, MEAN, NOISE = table(500, 2)  # whose noise has a standard deviation of 1.00
NEW, NEW_MEAN, NEW_NOISE = table(1500, 1)


def spread(frame):
    return 0.2 * np.exp(0.5 * frame.dose)


@pytest.fixture(scope="module", autouse=True)
def narrow_evidence_networks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("laplacebnn.estimators.stacking.HIDDEN", 4)
        yield


@pytest.fixture
def short_training(monkeypatch):
    monkeypatch.setattr("laplacebnn.estimators.deep_training.STEPS", (60, 60))


def regressor(**options):
    return lb.BayesianMLPRegressor(random_state=0, **options)


@pytest.fixture(scope="module")
def varying():
    return regressor().fit(FRAME, MEAN + spread(FRAME) * NOISE)


@pytest.fixture(scope="module")
def positive():
    return regressor().fit(FRAME, np.exp(MEAN + 0.4 * NOISE))


def test_noise_varies_only_where_the_data_show_it(varying, positive):
    y = NEW_MEAN + spread(NEW) * NEW_NOISE
    truth = stats.norm.logpdf(y, NEW_MEAN, spread(NEW)).mean()
    assert varying.target_ == "real" and varying.predictive(NEW).log_prob(y).mean() > truth - 0.1
    lower, upper = varying.predict_interval(NEW)
    widths = pd.Series(upper - lower).groupby(NEW.dose > 0).mean()
    assert 0.93 < y.between(lower, upper).mean() < 0.97 and 2 < widths[True] / widths[False] < 3.3  # e in truth
    lower, upper = np.log(positive.predict_interval(NEW))
    assert (upper - lower).std() < 0.1 * (upper - lower).mean()


def test_a_positive_target_takes_the_log_scale(positive):
    y = np.exp(NEW_MEAN + 0.4 * NEW_NOISE)
    lower, upper = positive.predict_interval(NEW)
    assert positive.target_ == "positive" and "log scale" in str(positive) and lower.min() > 0
    assert 0.93 < y.between(lower, upper).mean() < 0.97
    close(np.mean(positive.predict(NEW) / np.exp(NEW_MEAN + 0.08)), 1, 0.04)
    assert positive.predictive(NEW[:2]).log_prob([0.0, 1.0]).isinf().tolist() == [True, False]
    assert np.isfinite(positive.predict(NEW.assign(dose=1e9), return_std=True)).all()


def test_additive_noise_keeps_the_plain_scale_and_intervals_stop_at_zero():
    y = (1.3 + MEAN + 0.3 * NOISE).abs()
    model = regressor(hidden=5, n_members=1).fit(FRAME, y)
    assert model.target_ == "real" and model.predict_interval(NEW)[0].min() == 0
    assert regressor(hidden=5, n_members=1, target="real").fit(FRAME, y).predict_interval(NEW)[0].min() < 0
    with pytest.raises(ValueError, match=r'"positive" needs values above 0'):
        regressor(target="positive").fit(FRAME, y - 1)


@pytest.mark.parametrize("name", ["varying", "positive"])
def test_the_density_the_quantiles_and_the_samples_agree(name, request):
    model = request.getfixturevalue(name)
    assert 0 < model._stack.other_weight < 1
    grid = np.linspace(-8, 40, 9601)
    density = model.predictive(NEW.iloc[[0] * len(grid)]).log_prob(grid).exp().numpy()
    cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
    one = model.predictive(NEW[:1])
    close(np.interp([*np.ravel(model.predict_interval(NEW[:1], 0.8)), 40], grid, cdf), [0.1, 0.9, 1], 2e-3)
    draws = one.sample(20_000, seed=0).flatten().numpy()
    assert stats.kstest(draws, lambda y: np.interp(y, grid, cdf)).pvalue > 0.001
    close([draws.mean(), draws.std()], np.ravel(model.predict(NEW[:1], return_std=True)), 0.04)
    assert abs(one.entropy() - integrate.trapezoid(-density * np.log(density + 1e-300), grid)) < 0.03
    close(pickle.loads(pickle.dumps(one)).interval(0.9)[1], one.interval(0.9)[1])


def test_sample_y_draws_whole_functions_with_no_noise(varying):
    rows = pd.DataFrame({"dose": [0.5, 0.501, -1.5, 3.0], "site": ["west", "west", "north", "east"], "junk": 0.0})
    draws = varying.sample_y(rows, 4000)
    assert draws.shape == (4, 4000) and np.corrcoef(draws)[0, 1] > 0.99
    close(draws.var(1) / varying.predictive(rows).epistemic_variance[:, 0].numpy(), np.ones(4), 0.15)
    close(draws.mean(1), varying.predict(rows), 0.06)
    assert (varying.sample_y(rows, 3, random_state=1) == varying.sample_y(rows, 3, random_state=1)).all()


@pytest.mark.filterwarnings("ignore:.*levels that the fit never saw")
@pytest.mark.parametrize("change", [{"site": "east"}, {"site": None}, {"dose": np.nan}, {"dose": 4.0}, {"dose": -9.0}])
def test_what_the_fit_has_not_seen_widens_the_error_bar(varying, change):
    before, after = (varying.predict(rows, return_std=True)[1] for rows in (NEW[:200], NEW[:200].assign(**change)))
    assert (after > before).all() and after.mean() > 2 * before.mean()


def test_relevance_is_by_original_column(varying):
    expected = [1, (FRAME.site == "west").std() / np.sin(2 * FRAME.dose).std(), 0]
    close(list(varying.relevance_.values()), expected, 0.1)
    assert list(varying.relevance_) == list(FRAME) and "category with 3 levels" in str(varying)


def test_compare_the_plots_and_files_take_a_raw_frame(varying, tmp_path):
    y = NEW_MEAN + spread(NEW) * NEW_NOISE
    row = lb.compare({"fit": varying}, (NEW[["junk", "site", "dose"]], y))["fit"]
    close(
        [row["log_likelihood"], row["rmse"]],
        [varying.predictive(NEW).log_prob(y).mean(), np.sqrt(np.mean((varying.predict(NEW) - y) ** 2))],
        1e-3,
    )
    assert lb.plots.calibration(varying, (NEW[:50], y[:50])).lines
    lb.save(varying, tmp_path / "fit.safetensors")
    loaded = lb.load(tmp_path / "fit.safetensors")
    assert str(loaded) == str(varying) and (loaded.sample_y(NEW[:5], 9) == varying.sample_y(NEW[:5], 9)).all()


@pytest.mark.usefixtures("short_training")
def test_names_units_and_copies_change_nothing():
    frame, y = FRAME[:80], (MEAN + 0.2 * NOISE)[:80]
    weight = np.arange(80) % 9 // 4 + np.arange(80) % 2
    copies = frame.index.repeat(weight)
    first = regressor().fit(frame, y, sample_weight=weight).predict(frame, return_std=True)
    other = frame.assign(dose=32 - 1.8 * frame.dose, site=frame.site.str[::-1])
    second = regressor().fit(other.loc[copies], -1000 * y[copies]).predict(other, return_std=True)
    close(np.array(second) / [[-1000], [1000]], np.array(first), 1e-9)


def test_copies_and_large_weights_do_not_narrow_the_error_bars():
    frame, y = FRAME[:40], (MEAN + 0.3 * NOISE)[:40]
    thrice = frame.index.repeat(3)
    once = regressor(hidden=5, n_members=1).fit(frame, y).predict(NEW[:9], return_std=True)
    for arguments in ((frame.loc[thrice], y[thrice]), (frame, y, np.full(40, 1024))):
        close(
            np.array(regressor(hidden=5, n_members=1).fit(*arguments).predict(NEW[:9], return_std=True)), np.array(once)
        )


def test_limits_known_errors_and_gaps():
    sigma = np.where(FRAME.index % 2, 0.05, 0.5)
    seen = MEAN + np.hypot(sigma, 0.1) * NOISE
    y = lb.Targets(
        seen.clip(lower=-0.6).mask(FRAME.index < 9), weight=FRAME.index >= 9, sigma=sigma, left_censored=seen < -0.6
    )
    model = regressor().fit(FRAME, y)
    for weight in (0.0, 1.0):
        model._stack = replace(model._stack, other_weight=weight)
        predictive = model.predictive(NEW)
        assert np.sqrt(np.mean((model.predict(NEW) - NEW_MEAN) ** 2)) < 0.12
        assert 0.06 < predictive.aleatoric_variance.median().sqrt() < 0.14


@pytest.mark.slow
def test_counts():
    random = np.random.default_rng(0)
    y, y_new = (random.negative_binomial(3, 3 / (3 + np.exp(mean + 1))) for mean in (MEAN, NEW_MEAN))
    model = regressor(target="count").fit(FRAME, y)
    truth = stats.nbinom.logpmf(y_new, 3, 3 / (3 + np.exp(NEW_MEAN + 1))).mean()
    assert truth - 0.04 < model.predictive(NEW).log_prob(y_new).mean() < truth + 0.01
    ends = np.array(model.predict_interval(NEW[:100]))
    assert (ends % 1 == 0).all() and ends.min() == 0
    close(model.sample_y(NEW[:5], 500).mean(1) / model.predict(NEW[:5]), np.ones(5), 0.05)


@pytest.mark.slow
def test_class_weights_change_the_odds():
    def probability(mean):
        return 1 / (1 + np.exp(2 - 2 * mean))

    labels = np.where(stats.norm.cdf(NOISE) < probability(MEAN), "yes", "no")
    plain = lb.BayesianMLPClassifier(random_state=0).fit(FRAME, labels)
    assert np.abs(plain.predict_proba(NEW)[:, 1] - probability(NEW_MEAN)).mean() < 0.06
    weighted = lb.BayesianMLPClassifier(class_weight={"yes": 3}, random_state=0).fit(FRAME, labels)
    assert np.abs(weighted.predict_proba(NEW)[:, 1] - probability(NEW_MEAN + np.log(3) / 2)).mean() < 0.08
    near, far = (plain.predictive(rows) for rows in (NEW[:99], NEW[:99].assign(dose=9.0)))
    assert far.mutual_information().mean() > 5 * near.mutual_information().mean()
    close(near.entropy(), stats.entropy(near.probs, axis=1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
def test_several_outputs_and_several_labels():
    frame, y = (
        FRAME[:100],
        np.column_stack([FRAME.junk.abs() - 1, 9 * FRAME.dose])[:100] + 0.1 * NOISE[:200].reshape(100, 2),
    )
    model = regressor().fit(frame, np.ma.masked_where(np.eye(100, 2), y))
    assert model.score(frame, y) > 0.85 and model.sample_y(frame, 3).shape == (100, 2, 3)
    assert model.predict_interval(frame)[0].shape == (100, 2)
    assert (lb.BayesianMLPClassifier(random_state=0).fit(frame, y > 0).predict(frame) == (y > 0)).mean() > 0.85


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
@pytest.mark.parametrize("is_smooth", [False, True])
def test_a_long_table_gets_evidence_networks_only_if_they_earn_it(is_smooth, monkeypatch):
    monkeypatch.setattr("laplacebnn.estimators.deep_training.STEPS", (80, 80))
    for name, rows in {"SMALL_ROWS": 100, "LONG_ROWS": 200, "TRIAL_ROWS": 60}.items():
        monkeypatch.setattr(f"laplacebnn.estimators.stacking.{name}", rows)
    y = FRAME.dose + 0.001 * NOISE if is_smooth else np.sign(np.sin(4 * FRAME.dose)) + 0.05 * NOISE
    model = regressor().fit(FRAME, y)
    expected = (2, True) if is_smooth else (int(model._stack.other_weight < 1), False)
    assert (len(model.posteriors_), model._stack.other_weight < 0.5) == expected


@pytest.mark.slow
def test_deep_members_are_sure_of_well_separated_classes():
    def labels(frame):
        return frame.site + np.where(frame.dose > 0, " high", " low")

    model = lb.BayesianMLPClassifier(random_state=0).fit(FRAME[:150], labels(FRAME[:150]))
    model._stack = replace(model._stack, other_weight=1.0)
    clear = NEW[NEW.dose.abs().between(0.3, 1.8)]
    assert lb.compare({"deep": model}, (clear, labels(clear)))["deep"]["log_likelihood"] > -0.05


def test_stacking_finds_the_share_of_a_mixture():
    y = np.random.default_rng(0).normal(size=5000) + 3 * (np.arange(5000) < 1500)
    first, second = (torch.tensor(stats.norm.logpdf(y, mean)) for mean in (3, 0))
    close(stacking_weight(first, second, torch.ones(5000, dtype=torch.float64)), 0.3, 0.02)


def test_copies_share_a_fold_and_replicates_do_not():
    x = torch.arange(20.0, dtype=torch.float64).repeat(16)[:, None]
    features = Features(x, x.isnan(), x)
    copies = Folds.of(distinct_rows(features, lb.Targets(x)))
    assert ((copies.training_weight == 0).sum(0) == 1).all() and copies.training_weight.max() == 1
    replicates = Folds.of(distinct_rows(features, lb.Targets((torch.arange(320) < 160).long())))
    assert replicates.training_weight.shape == (8, 40) and (replicates.training_weight == 7).all()


def test_the_share_of_a_members_error_that_is_chance():
    """Each member errs by a common part of variance 3, and a part of its own of variance 1."""
    common, own = 3**0.5 * randn(4000, 1, seed=0), randn(8, 4000, 1, seed=1)
    output = torch.cat([own, torch.ones_like(own)], -1)
    trained = torch.arange(8)[:, None] != torch.arange(4000) % 8
    assert 0.25 <= _chance_share(output, lb.Targets(common), trained) < 0.33  # large errors count a little less
    assert _chance_share(torch.ones_like(output), lb.Targets(common), trained) < 1e-9
