"""Each test fails without the safeguard that it is named for. `benchmarks/safeguards` measures what they gain."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes, load_iris

import laplacebnn as lb
from laplacebnn.model.joints import make_log_joint
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.gauss_newton import GaussNewtonState
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.starting import find_whitening
from tests import reference
from tests.problems import blobs, close, plane, randn, small_model, wave


def diabetes(rows):
    x, y = (torch.tensor(array[:rows]) for array in load_diabetes(return_X_y=True))
    return (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()


def stages(post, name):
    return [entry for entry in post.history if entry.stage == name]


def trained(model, data, **options):
    model = lb.fit(model, data, lb.Laplace(tune=None)).model
    return lb.fit(model, data, lb.Laplace(optimizer=None, tune=None, **options))


@pytest.fixture
def gauss_newton_steps(monkeypatch):
    steps = []
    step = GaussNewtonState._damped_step
    monkeypatch.setattr(GaussNewtonState, "_damped_step", lambda *args: steps.append(1) or step(*args))
    return steps


def test_beta_ceiling():
    x = randn(50, 3)
    y = x @ randn(3, 1, seed=1)
    post = lb.fit(small_model(3, ()), (x, y))
    close(post.beta, 1e10 / y.var(correction=0), 1e-6)


def ripple(x):
    return 0.8 * x + 0.3 * (8 * x).sin()


def test_a_ripple_on_a_trend_is_found_by_a_steep_retry():
    random = np.random.default_rng(1)
    x = torch.tensor(random.uniform(-2, 2, (100, 1)))
    y = ripple(x) + 0.1 * torch.tensor(random.normal(size=(100, 1)))
    predictive = lb.fit(lb.Model(lb.mlp(1, 20, 1, seed=1)), (x, y)).predictive(x)
    errors = predictive.mean - ripple(x)
    assert errors.std() < 0.07  # the straight line's are 0.21
    assert (errors.abs() < 1.96 * predictive.epistemic_variance.sqrt()).double().mean() > 0.85


@pytest.mark.filterwarnings("ignore:Each row appears:laplacebnn.FitWarning")
@pytest.mark.parametrize("copies", [1, 3])
def test_residuals_that_are_only_noise_start_no_retry(copies):
    x, y = wave(150, 1)
    assert not stages(lb.fit(small_model(1), (x.repeat(copies, 1), y.repeat(copies, 1))), "retry")


def test_a_wave_in_few_rows_is_kept_although_a_constant_has_the_higher_evidence():
    random = np.random.default_rng(1)
    x = torch.tensor(random.uniform(-2, 2, (30, 1)))
    y = (7 * x).sin() + 0.1 * torch.tensor(random.normal(size=(30, 1)))
    post = lb.fit(lb.Model(lb.mlp(1, 20, 1, seed=1)), (x, y))
    assert post.log_evidence < max(entry.log_evidence for entry in stages(post, "round"))
    assert post.beta**-0.5 < 0.25  # a constant's is 0.7


def test_patience_best_round_and_climb():
    post = lb.fit(small_model(10, (20,)), diabetes(300))
    rounds, climbs = stages(post, "round"), stages(post, "climb")
    best = max(rounds[1:], key=lambda entry: entry.log_evidence)
    assert len(rounds) < 50
    assert best is not rounds[-1]
    close(climbs[0].alpha, best.alpha)
    assert post.log_evidence > climbs[0].log_evidence + 5


def test_prune():
    post = lb.fit(small_model(9, (10,), groups="ard"), wave(100, 9, noise=0.3))
    assert (post.gamma[1:9] < 0.5).all()


def test_secant_step():
    post = trained(small_model(4, (10,)), wave(60, 4, noise=0.3, seed=2))
    assert len(lb.tune(post).history) < 17


def test_fading_groups():
    x, y = plane(40, 2)
    post = lb.fit(small_model(6, (), groups="ard"), (torch.cat([x, randn(40, 4, seed=5)], 1), y))
    assert post.converged and (post.gamma < 1e-3).any()


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
def test_em_form_of_beta():
    x, y = wave(30, 8)
    post = lb.tune(trained(small_model(8, (20,)), (x, y), structure="diag"))
    assert post.beta > 0.01


def test_validation_ties():
    x, y = wave(120, seed=4)
    post = lb.tune(trained(small_model(), (x[:100], y[:100])), validation=(x[100:], y[100:]))
    assert post.alpha < 1e6


def test_temperature_from_1_to_3():
    x, y = map(torch.tensor, load_iris(return_X_y=True))
    data = ((x[:100] - x.mean(0)) / x.std(0), y[:100])
    post = lb.fit(small_model(4, (), 2, lb.Categorical()), data)
    assert lb.tune(post, leave_one_out=data).calibration.temperature == pytest.approx(3, rel=0.05)


def test_stall_at_kinks():
    model = lb.Model(lb.mlp(2, 20, 1, activation="relu", seed=0))
    assert lb.fit(model, wave(), lb.Laplace(optimizer=lb.CG(max_steps=40), tune=None)).converged


@pytest.mark.parametrize(("name", "off", "share"), [("SLOW_PROGRESS", np.inf, 0.75), ("DAMPING_FLOOR", 0.0, 0.97)])
def test_momentum_and_damping_floor(name, off, share, gauss_newton_steps, monkeypatch):
    def steps():
        gauss_newton_steps.clear()
        for x in (randn(60, 2, seed=seed) for seed in range(4)):
            model = lb.Model(lb.mlp(2, 20, 1, seed=0), lb.Gaussian(1e5))
            lb.fit(model, (x, x[:, :1].sin() * x[:, 1:].cos()), lb.Laplace(tune=None))
        return len(gauss_newton_steps)

    with_it = steps()
    monkeypatch.setattr(f"laplacebnn.optimize.gauss_newton.{name}", off)
    assert with_it < share * steps()


def test_lbfgs_after_each_step(gauss_newton_steps):
    lb.fit(small_model(10, (20,)), diabetes(100), lb.Laplace(tune=None))
    assert len(gauss_newton_steps) < 30


def regressor(**options):
    return lb.BayesianMLPRegressor(5, verbose=False, random_state=0, **options)


def test_three_priors():
    # Seven of the eight inputs are noise. With one alpha for all weights, the log-likelihood is about 0.
    x, y = wave(360, 8)
    fitted = regressor().fit(x[:60], y[:60, 0])
    assert fitted.predictive(x[60:]).log_prob(y[60:, 0]).mean() > 0.5


def test_fewer_classifiers():
    x, y = blobs(330)

    def rounds_and_score(**options):
        fitted = lb.BayesianMLPClassifier(3, verbose=False, random_state=0, **options).fit(x[:60], y[:60])
        rounds = sum(len(post.history) for post in fitted.posteriors_)
        return rounds, fitted.predictive(x[60:]).log_prob(y[60:]).mean()

    rounds, score = rounds_and_score()
    rounds_of_three, score_of_three = rounds_and_score(n_members=3)
    assert rounds < 0.8 * rounds_of_three
    assert score > score_of_three - 0.02


def test_widening():
    x, y = wave(40)
    fitted = regressor(n_members=1).fit(x, y[:, 0])
    (member,) = fitted.posteriors_
    data = (fitted.standardise(x), (y - y.mean()) / y.std(correction=0))
    plain = lb.tune(member, leave_one_out=data).predictive(data[0]).aleatoric_variance.mean() * y.var(correction=0)
    close(fitted.predictive(x).aleatoric_variance.mean() / plain, (1 - member.gamma.sum() / 40) ** -1.5, 0.05)


def test_sign_grid_and_sorted_rows():
    x, y = (tensor.numpy() for tensor in wave(60))
    fitted = regressor(n_members=1).fit(x, y)
    other = regressor(n_members=1).fit(32 - 1.8 * x[::-1], y[::-1])
    for first, second in zip(fitted.posteriors_, other.posteriors_):
        assert np.array_equal(first.model.weights, second.model.weights)


def test_tied_alphas():
    post = lb.fit(small_model(3, groups="ard"), wave(60, 3))
    assert all(len(entry.alpha[:3].unique()) == 1 for entry in post.history[:8])
    assert post.alpha[1] > 10 * post.alpha[0]


def test_single_steps():
    with pytest.warns(lb.ConvergenceWarning, match="alpha and beta"):
        post = lb.fit(small_model(), wave(), lb.Laplace(tune=lb.Evidence(keep="last", max_rounds=3)))
    # The first rounds end far from the mode, so the noise is still taken to be large.
    assert post.history[1].beta < 20


def test_loose_tolerance(monkeypatch):
    gradients = []
    value_and_grad = Objective.value_and_grad
    monkeypatch.setattr(Objective, "value_and_grad", lambda *args: gradients.append(1) or value_and_grad(*args))

    def work_and_evidence():
        gradients.clear()
        post = lb.fit(small_model(10, (20,)), diabetes(300))
        assert post.converged
        return len(gradients), post.log_evidence

    work, evidence = work_and_evidence()
    monkeypatch.setattr("laplacebnn.evidence.safeguards.LOOSE_TOLERANCE", 0.0)
    strict_work, strict_evidence = work_and_evidence()
    assert work < 0.85 * strict_work
    assert evidence > strict_evidence - 1


def test_first_damping():
    model, (x, y) = small_model(likelihood=lb.Gaussian(1.0)), wave(20)
    objective = Objective(lb.Laplace().operator(Problem(model, (x, y))))
    weights = lb.CG().start(objective, lambda: None).step(objective.expand_ggn(model))
    output, slopes = reference.jacobian(model.to_module(), x)
    slopes = slopes[:, 0]
    gradient = slopes.T @ (output - y)[:, 0] + model.weights
    close(model.weights - weights, torch.linalg.solve(slopes.T @ slopes + 101 * torch.eye(model.dim), gradient), 1e-6)


def test_adams_one_batch():
    model = lb.Model(lb.mlp(2, 10, 1, activation="relu", seed=0), lb.Gaussian(100.0))

    def final_error(batch_size):
        method = lb.Laplace(optimizer=lb.Adam(steps=100, batch_size=batch_size), tune=None)
        return lb.fit(model, wave(300), method).history[-1].error

    # The noise of minibatches stops the search several nats short.
    assert final_error(None) < final_error(128) - 3


def test_first_descent():
    x, y = wave(noise=0.01)
    model = small_model(likelihood=lb.Gaussian(1e4))
    whitening = find_whitening(make_log_joint(model, (x, y)), dense=False)
    assert (model.replace(weights=whitening.loc).to_module()(x) - y).std() < 0.1
