"""The structures for large networks, each against a dense answer where it is exact."""

import copy

import pytest
import torch
from torch import nn

import laplacebnn as lb
from laplacebnn.curvature.structures import auto, matrix_free
from tests import reference
from tests.problems import blobs, close, randn, small_model, wave

ALPHA = 2.0
BETA = 30.0
STRUCTURES = {"ekfac": "ekfac", "nystrom": lb.Nystrom(10), "matrix_free": "matrix_free"}
each_structure = pytest.mark.parametrize("structure", STRUCTURES.values(), ids=STRUCTURES)


def as_given(model, data, structure, **options):
    return lb.fit(model, data, lb.Laplace(structure=structure, optimizer=None, tune=None, **options), seed=0)


def regression(rows=40):
    return small_model(likelihood=lb.Gaussian(BETA), alpha=ALPHA), wave(rows)


def dense_covariance(net, x, error):
    curvature = reference.gauss_newton(net, x, error)
    return torch.linalg.inv(curvature + ALPHA * torch.eye(len(curvature)))


def test_nystrom_at_full_rank_is_the_full_posterior():
    model = small_model(outputs=3, likelihood=lb.Categorical(), alpha=ALPHA)
    x, y = blobs(40)
    post = as_given(model, (x, y), lb.Nystrom(model.dim))
    covariance = dense_covariance(model.network, x, reference.cross_entropy(y))
    jacobian = reference.jacobian(model.network, randn(4, 2))[1].flatten(0, 1)
    close(post.output_covariance(randn(4, 2)), jacobian @ covariance @ jacobian.T, 1e-6)
    close(post.gamma.sum(), model.dim - ALPHA * covariance.trace(), 1e-6)


def test_nystrom_at_a_low_rank_keeps_the_top_directions_and_errs_narrow():
    model, (x, y) = regression()
    jacobian = reference.jacobian(model.network, x)[1][:, 0]
    features = jacobian @ torch.linalg.svd(jacobian).Vh[:3].T
    expected = (features @ torch.linalg.inv(BETA * features.T @ features + ALPHA * torch.eye(3)) * features).sum(1)
    found = as_given(model, (x, y), lb.Nystrom(3)).predictive(x).epistemic_variance[:, 0]
    close(found, expected, 1e-3)
    assert (found < as_given(model, (x, y), "full").predictive(x).epistemic_variance[:, 0]).all()


def test_ekfac_on_one_row_has_each_layer_exactly():
    model = small_model(outputs=3, likelihood=lb.Categorical(), alpha=ALPHA)
    x, y = (part[:1] for part in blobs())
    curvature = reference.gauss_newton(model.network, x, reference.cross_entropy(y))
    by_layer = torch.block_diag(curvature[:18, :18], curvature[18:, 18:])
    expected = torch.linalg.inv(by_layer + ALPHA * torch.eye(model.dim))
    close(as_given(model, (x, y), "ekfac").covariance(), expected)


def test_ekfac_is_nearer_the_curvature_than_kronecker_factors_and_keeps_its_trace():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2)).double()
    x, y = randn(30, 2, 5), randn(30, 2, seed=1)
    model = lb.Model(net, lb.Gaussian(1.0), lb.Prior(alpha=ALPHA))
    exact = reference.gauss_newton(net, x, reference.squared_error(y))
    corrected, plain = (
        as_given(model, (x, y), name).covariance().inverse() - ALPHA * torch.eye(model.dim)
        for name in ("ekfac", "kron")
    )
    close(corrected.trace(), exact.trace())
    assert (corrected - exact).norm() < (plain - exact).norm()


def test_matrix_free_has_the_dense_variances_and_gamma_within_its_sampling_error(monkeypatch):
    monkeypatch.setattr(matrix_free, "DRAWS", 4000)
    model, (x, y) = regression()
    post = as_given(model, (x, y), "matrix_free")
    covariance = dense_covariance(model.network, x, reference.squared_error(y, BETA))
    far = 2 * randn(20, 2)
    ratio = post.predictive(far).epistemic_variance / reference.output_variance(model.network, far, covariance)
    assert (ratio - 1).abs().max() < 0.1  # four standard errors
    assert abs(post.gamma.sum() - (model.dim - ALPHA * covariance.trace())) < 0.3


def test_matrix_free_finds_the_alpha_and_beta_of_the_full_structure():
    data = wave(200)
    model = lb.fit(small_model(), data).model
    free, full = (
        lb.fit(model, data, lb.Laplace(structure=name, optimizer=None), seed=0) for name in ("matrix_free", "full")
    )
    assert abs(free.alpha / full.alpha - 1) < 0.15
    assert abs(free.beta / full.beta - 1) < 0.05


def test_matrix_free_warns_if_its_solve_stops_short(monkeypatch):
    monkeypatch.setattr(matrix_free, "MAX_STEPS", 0)
    with pytest.warns(UserWarning, match="stopped short"):
        as_given(*regression(), "matrix_free")


def test_matrix_free_refuses_what_needs_a_determinant():
    post = as_given(*regression(), "matrix_free")
    assert "128 draws" in str(post)
    with pytest.raises(ValueError, match=r"matrix_free.*log_evidence"):
        post.log_evidence_at(alpha=1.0)
    assert lb.compare({"free": post}, wave(10, seed=1))["free"]["ln_z"] is None


@each_structure
def test_a_structure_finds_the_weights_and_tunes(structure):
    held_out = wave(100, seed=1)
    post = lb.fit(small_model(), wave(100), lb.Laplace(structure=structure), seed=0)
    before, after = (
        own.predictive(held_out[0]).log_prob(held_out[1]).mean() for own in (post, lb.tune(post, validation=held_out))
    )
    assert 0 < before <= after + 1e-9
    assert lb.tune(post).gamma.sum() > 5


@each_structure
def test_a_structure_is_saved_and_copied(structure, tmp_path):
    post = as_given(*regression(), structure)
    lb.save(post, tmp_path / "post.safetensors")
    for other in (lb.load(tmp_path / "post.safetensors"), copy.deepcopy(post)):
        close(other.predictive(randn(5, 2)).std, post.predictive(randn(5, 2)).std, 1e-12)
        assert str(other) == str(post)


@pytest.mark.parametrize("structure", ["ekfac", lb.Nystrom(25), "matrix_free"], ids=STRUCTURES)
def test_a_weight_counts_as_copies_of_the_row(structure, monkeypatch):
    monkeypatch.setattr(matrix_free, "DRAWS", 4000)
    model, (x, y) = regression(30)
    weight = torch.arange(30) % 3 * 2
    weighted = as_given(model, (x, lb.Targets(y, weight=weight)), structure)
    copied = as_given(model, (x.repeat_interleave(weight, 0), y.repeat_interleave(weight, 0)), structure)
    ratio = weighted.predictive(x).epistemic_variance / copied.predictive(x).epistemic_variance
    assert (ratio - 1).abs().max() < (0.13 if structure == "matrix_free" else 1e-6)


@pytest.mark.parametrize("structure", ["matrix_free", lb.Nystrom(5)], ids=str)
def test_an_update_is_refused_by_name(structure):
    with pytest.raises(ValueError, match=r"(?i)matrix_free|nystrom"):
        as_given(*regression(), structure).update(wave(5))


def test_ekfac_updates():
    model, (x, y) = regression()
    updated = as_given(model, (x[:20], y[:20]), "ekfac").update((x[20:], y[20:]), optimizer=None)
    exact = reference.gauss_newton(model.network, x, reference.squared_error(y, BETA))
    close(updated.eigenvalues.sum(), exact.trace())


def test_auto_takes_the_best_that_is_affordable_and_says_why(monkeypatch):
    model, data = small_model(hidden=(40, 40)), wave(3000)
    assert '"full" was chosen' in str(as_given(*regression(), "auto"))
    monkeypatch.setattr(auto, "BUDGET", 1e8)
    post = as_given(model, data, "auto")
    assert '"kron" was chosen: "full" would take too long' in str(post)
    close(post.log_evidence, as_given(model, data, "kron").log_evidence)
    monkeypatch.undo()
    monkeypatch.setenv("LAPLACEBNN_MEMORY_GB", "0.05")
    assert '"full" would not fit in memory' in str(as_given(model, data, "auto"))
    with pytest.raises((ValueError, MemoryError), match='"auto"'):
        as_given(model, data, "full")


def test_the_most_uncertain_weights_get_the_full_posterior():
    model, (x, y) = regression()
    curvature = reference.gauss_newton(model.network, x, reference.squared_error(y, BETA))
    chosen = curvature.diagonal().argsort()[:7].sort().values
    post = as_given(model.restrict(lb.MostUncertain(7)), (x, y), "full")
    close(post.model.weights, model.weights[chosen])
    close(post.covariance(), torch.linalg.inv(curvature[chosen][:, chosen] + ALPHA * torch.eye(7)))
    with pytest.raises(ValueError, match="25"):
        model.restrict(lb.MostUncertain(26))


@pytest.mark.parametrize(("structure", "curvature"), [("matrix_free", "ggn"), ("diag", "sampled_fisher")])
def test_an_image_of_more_outputs_than_backward_passes(structure, curvature):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 1, 1)).double()
    x = randn(2, 1, 72, 72)
    y = net(x).detach() + 0.1 * randn(2, 1, 72, 72, seed=1)
    post = as_given(lb.Model(net, lb.Gaussian(BETA), lb.Prior(alpha=ALPHA)), (x, y), structure, curvature=curvature)
    names, values = zip(*net.named_parameters())
    slopes = torch.func.jacfwd(lambda own: torch.func.functional_call(net, dict(zip(names, own)), x).flatten())(values)
    jacobian = torch.cat([slope.flatten(1) for slope in slopes], 1).detach()
    precision = BETA * jacobian.T @ jacobian + ALPHA * torch.eye(23)
    covariance = precision.inverse() if structure == "matrix_free" else precision.diagonal().reciprocal().diag()
    expected = (jacobian @ covariance * jacobian).sum(1)
    found = post.predictive(x).epistemic_variance
    assert found.shape == y.shape
    assert 0.6 < found.mean() / expected.mean() < 1.6


def test_a_sampled_curvature_of_too_low_a_rank_warns_and_auto_avoids_it():
    net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 1, 1)).double()
    x = randn(2, 1, 16, 16)
    model = lb.Model(net, lb.Gaussian(1000.0), lb.Prior(alpha=ALPHA))
    with pytest.warns(lb.FitWarning, match="only 8 directions"):
        as_given(model, (x, net(x).detach()), "full", curvature="sampled_fisher")
    assert '"kron" was chosen' in str(as_given(model, (x, net(x).detach()), "auto"))


def test_a_vocabulary_is_predicted_with_the_confidence_of_the_network():
    net = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 5000))
    x = torch.randint(10, (8, 4))
    y = (7 * x + 100).masked_fill(x == 0, -100)
    adam = torch.optim.Adam(net.parameters(), lr=0.03)
    for _ in range(150):
        adam.zero_grad()
        nn.functional.cross_entropy(net(x).flatten(0, 1), y.flatten()).backward()
        adam.step()
    model = lb.Model(net, lb.Categorical()).restrict("1.*")
    post = lb.fit(model, (x, y), lb.Laplace(structure="kron", curvature="sampled_fisher", optimizer=None), seed=0)
    confidence, guess = post.predictive(x).probs[x > 0].max(1)
    assert torch.equal(guess, y[x > 0])
    assert confidence.mean() > 0.9


def test_quantised_weights_must_be_frozen():
    net = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    net[0].weight = nn.Parameter(net[0].weight.detach().to(torch.float8_e4m3fn))
    with pytest.raises(ValueError, match=r"0\.weight.*quantised"):
        lb.Model(net)
