"""New rows for a fitted posterior."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import laplacebnn as lb
from tests import reference
from tests.problems import AS_GIVEN, blobs, close, plane, randn, small_model, wave

UNTUNED = lb.Laplace(tune=None)
STRUCTURES = ["full", "kron", "diag", lb.LowRank(40)]


def in_turn(model, x, y, cuts, method=UNTUNED, **options):
    first, *rest = zip(x.tensor_split(cuts), y.tensor_split(cuts))
    post = lb.fit(model, first, method)
    for batch in rest:
        post = post.update(batch, **options)
    return post


@given(st.sets(st.integers(1, 15), min_size=2, max_size=2), st.sampled_from([1.0, 30.0]))
def test_two_updates_of_a_linear_model_equal_one_fit(cuts, alpha):
    x, y = plane(16, inputs=7)  # under 8 rows are held in the dual form
    post = in_turn(small_model(7, (), alpha=alpha, mean=0.2), x, y, sorted(cuts))
    mean, covariance, evidence = reference.linear_posterior(x, y - 0.2 * (x.sum(1, keepdim=True) + 1), alpha, 10.0)
    close(post.model.weights, mean + 0.2)
    close(post.covariance(), covariance)
    close(post.log_evidence, evidence)


@pytest.mark.parametrize("curvature", ["ggn", "exact"])
@pytest.mark.parametrize("cuts", [[2, 4], [3, 12], [10, 12]])
def test_updates_with_a_beta_per_output(cuts, curvature):
    x, y = plane(16, inputs=7, outputs=2)
    model = small_model(7, (), 2, lb.Gaussian([2.0, 50.0]))
    post = in_turn(model, x, y, cuts, lb.Laplace(curvature=curvature, tune=None))
    each = [reference.linear_posterior(x, y[:, [c]], 1.0, beta) for c, beta in enumerate([2.0, 50.0])]
    order = [*range(7), *range(8, 15), 7, 15]
    close(post.model.weights, torch.cat([mean for mean, _, _ in each])[order])
    close(post.covariance(), torch.block_diag(*(covariance for _, covariance, _ in each))[order][:, order])
    close(post.log_evidence, each[0][2] + each[1][2])


def test_the_dual_form_gives_way_once_targets_outnumber_weights():
    x, y = plane(16, inputs=7)
    few = in_turn(small_model(7, ()), x[:6], y[:6], [3])
    assert "dual" in repr(few) and "dual" not in repr(few.update((x[6:], y[6:])))


@pytest.mark.parametrize(("beta", "tolerance"), [(10.0, 1e-6), ((2.0, 50.0), 0.02)])
def test_tuning_after_updates_is_as_after_one_fit(beta, tolerance):
    """With a beta per output, the old rows' slope is shared out among the outputs only roughly."""
    x, y = plane(30, outputs=2)
    model = small_model(3, (), 2, lb.Gaussian(beta))
    stepwise, whole = lb.tune(in_turn(model, x, y, [4, 12])), lb.tune(lb.fit(model, (x, y), UNTUNED))
    close(stepwise.beta, whole.beta, tolerance)
    close(stepwise.log_evidence, whole.log_evidence, tolerance)


def test_a_trained_head_that_is_updated_forgets_nothing():
    x, y = wave(40)
    model = small_model().restrict("last_layer")
    post, whole = in_turn(model, x, y, [4, 20]), lb.fit(model, (x, y), UNTUNED)
    close(post.predictive(2 * x).variance, whole.predictive(2 * x).variance)
    close(post.predictive(2 * x).mean, whole.predictive(2 * x).mean)


@pytest.mark.parametrize("end", [3, 0], ids=["known region", "new region"])
def test_five_updates_keep_the_first_batchs_fit(end):
    """The later rows all lie on the right, so the left is known from the first batch alone."""
    first = torch.linspace(-3, end, 40, dtype=torch.float64)[:, None]
    x = torch.cat([first, 3 * torch.rand(100, 1, dtype=torch.float64)])
    y, model = x.sin() + 0.1 * randn(140, 1), small_model(1, (20,), likelihood=lb.Gaussian(100.0))
    post = in_turn(model, x, y, [40, 60, 80, 100, 120])
    forgetful = lb.fit(model, (x[120:], y[120:]), UNTUNED)

    def miss(post, x):
        return float((post.predictive(x).mean - x.sin()).square().mean().sqrt())

    assert miss(post, first) < 0.1 and miss(post, x[40:]) < 0.05 and miss(forgetful, first) > 0.3
    assert post.beta == 100.0 and post.alpha.tolist() == [1.0]


def test_an_update_is_the_mode_under_the_old_posterior():
    (x, y), model = wave(40), small_model()
    old = lb.fit(model, (x[:20], y[:20]), UNTUNED)
    new = old.update((x[20:], y[20:]))
    net, error = new.model.to_module(), reference.squared_error(y[20:], 10.0)
    held, step = old.covariance().inverse(), new.model.weights - old.model.weights
    slope = nn.utils.parameters_to_vector(torch.autograd.grad(error(net(x[20:])), list(net.parameters()))) + held @ step
    close(new.covariance().inverse(), held + reference.gauss_newton(net, x[20:], error))
    assert slope @ new.covariance() @ slope / 2 < 0.01
    fit = torch.distributions.Normal(net(x[20:]), 0.1**0.5).log_prob(y[20:]).sum() - step @ held @ step / 2
    close(new.log_evidence - old.log_evidence, fit + (new.covariance().logdet() + held.logdet()) / 2, 1e-6)


@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
def test_curvatures_add_at_fixed_weights(structure):
    (x, y), model = blobs(30), small_model(2, (4,), 3, lb.Categorical())
    method = lb.Laplace(structure=structure, optimizer=None, tune=None)
    post, whole = in_turn(model, x, y, [4, 15], method, optimizer=None), lb.fit(model, (x, y), method)
    close(post.covariance(), whole.covariance(), 1e-6)
    close(post.log_evidence, whole.log_evidence, 1e-6)


@pytest.mark.parametrize(
    ("structure", "curvature"),
    [*((s, "ggn") for s in STRUCTURES), ("full", "exact"), ("kron", lb.SampledFisher(1)), ("diag", "empirical_fisher")],
    ids=str,
)
def test_every_structure_learns_from_new_rows_and_leaves_the_old_posterior(structure, curvature):
    (x, y), model = blobs(120), small_model(2, (4,), 3, lb.Categorical())
    method = lb.Laplace(structure=structure, curvature=curvature, tune=None)
    first = lb.fit(model, (x[:30], y[:30]), method)
    before = first.predictive(x).probs
    post, whole = first.update([(x[30:70], y[30:70]), (x[70:], y[70:])]), lb.fit(model, (x, y), method)
    assert torch.equal(first.predictive(x).probs, before) and post.history[-1].stage == "update"
    target = whole.predictive(x).probs
    assert (post.predictive(x).probs - target).abs().mean() < (before - target).abs().mean() / 2
    assert post.log_evidence == pytest.approx(whole.log_evidence, rel=0.15)


def test_a_failed_update_changes_nothing():
    x, y = wave(10)
    post = lb.fit(small_model(), (x, y), AS_GIVEN)
    before = post.predictive(x).variance
    with pytest.raises(ValueError, match="one-shot"):
        post.update(iter([(x, y)]))
    with pytest.raises(ValueError, match="NaN"):
        post.update((x, y * torch.nan))
    assert torch.equal(post.predictive(x).variance, before)


def test_the_evidence_tunes_a_relu_network_on_minibatches():
    (x, y), (x_new, y_new) = wave(600, noise=0.2), wave(500, noise=0.2, seed=1)
    net = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=64, shuffle=True)
    method = lb.Laplace(structure="kron", optimizer=lb.Adam(batch_size=64, steps=60))
    post = lb.fit(lb.Model(net, lb.Gaussian(1.0), lb.Prior(groups="layer")), loader, method)
    lower, upper = post.predictive(x_new).interval(0.9)
    assert post.converged and 18 < post.beta < 30 and post.log_evidence > post.history[0].log_evidence
    assert 0.85 < ((lower < y_new) & (y_new < upper)).double().mean() < 0.95


@pytest.mark.parametrize("seed", range(4))
def test_batches_that_march_along_the_input_are_all_kept(seed):
    x = torch.linspace(-3, 3, 180, dtype=torch.float64)[:, None]
    model = lb.Model(lb.mlp(1, 20, 1, seed=seed), lb.Gaussian(100.0))
    pred = in_turn(model, x, x.sin() + 0.1 * randn(180, 1, seed=seed), [30, 60, 90, 120, 150]).predictive(x)
    assert (pred.mean - x.sin()).view(6, 30).square().mean(1).sqrt().max() < 0.1


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_updates_of_a_linear_model_are_tuned_as_one_fit_is(structure):
    """The first rows are too many to keep, so they enter by their expansion alone."""
    x, y = plane(1400)
    y = y + (torch.arange(1400) >= 1100)[:, None] * randn(1400, 1, seed=5)
    model, method = lb.Model(lb.mlp(3, (), 1, seed=0), prior=lb.Prior(1.0)), lb.Laplace(structure=structure)
    post, whole = in_turn(model, x, y, [1100], method), lb.fit(model, (x, y), method)
    assert post.beta == pytest.approx(whole.beta, rel=1e-3)
    assert float(post.alpha) == pytest.approx(float(whole.alpha), rel=1e-3)
    assert post.log_evidence == pytest.approx(whole.log_evidence, abs=1e-2)
    assert in_turn(model, x, y, [1100], method, tune=None).beta > 2 * whole.beta


def test_kept_weights_are_tuned_again_too():
    (x, y), method = wave(60), lb.Laplace(optimizer=None, calibrate=False)
    post, whole = in_turn(small_model(), x, y, [20], method, optimizer=None), lb.fit(small_model(), (x, y), method)
    close(post.beta, whole.beta, 1e-5)
    close(post.alpha, whole.alpha, 1e-5)


def test_an_update_finds_what_the_first_few_rows_could_not_show():
    x = 4 * torch.rand(220, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) - 2
    truth = x + 0.4 * (5 * x).sin()
    post = in_turn(lb.Model(lb.mlp(1, 12, 1, seed=0)), 1990 + x, truth + 0.1 * randn(220, 1), [10], lb.Laplace())
    assert (post.predictive(1990 + x).mean - truth).square().mean().sqrt() < 0.05
    assert post.beta**-0.5 == pytest.approx(0.1, rel=0.15)


def test_a_few_kept_rows_stand_in_for_many_without_lending_their_noise(monkeypatch):
    monkeypatch.setattr("laplacebnn.laplace.replay.REPLAY_ROWS", 60)
    x = torch.linspace(-2, 2, 2400, dtype=torch.float64)[:, None]
    y = (3 * x).sin() + 0.1 * randn(2400, 1)
    first = lb.fit(lb.Model(lb.mlp(1, 10, 1, seed=0)), (x[:1200], y[:1200]))
    before, after = (post.predictive(x[:1200]) for post in (first, first.update((x[1200:], y[1200:]))))
    band = before.epistemic_variance.mean().sqrt()
    assert after.epistemic_variance.mean().sqrt() / band == pytest.approx(1, abs=0.35)
    assert (after.mean - before.mean).square().mean().sqrt() < band  # 60 rows as they are would miss by four times it


def test_an_update_keeps_what_validation_rows_chose():
    tuned = lb.tune(lb.fit(small_model(3, ()), plane(20)), validation=plane(30, seed=5))
    post = tuned.update(plane(60, seed=9))
    assert (post.beta, post.alpha) == (tuned.beta, tuned.alpha)
    assert tuned.update(plane(60, seed=9), tune=lb.Evidence()).beta != tuned.beta
