"""Each pair of calls in docs/migrating.md, against laplace-torch itself. `make test-slow` installs it."""

import importlib
import importlib.util
import inspect
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

import laplacebnn as lb
from tests.problems import AS_GIVEN, blobs, close, plane, randn, wave

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("laplace") is None, reason="laplace-torch is not installed"),
    pytest.mark.filterwarnings("ignore:By default `link_approx`"),
]
#: By laplace-torch's name for the task: our likelihood, the number of outputs, and the rows.
TASKS = {"regression": (lb.Gaussian(1.0), 2, plane(40, 2, 2)), "classification": (lb.Categorical(), 3, blobs(40))}
X_NEW = randn(5, 2, seed=9)
each_task = pytest.mark.parametrize("task", TASKS)


@pytest.fixture(scope="module")
def peer():
    return importlib.import_module("laplace")


def loader(x, y):
    return DataLoader(TensorDataset(x, y), batch_size=16)


def network(outputs, bias=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 4, bias), nn.Tanh(), nn.Linear(4, outputs, bias)).double()


def theirs(peer, task, subset="all", structure="full", bias=True, **options):
    _, outputs, rows = TASKS[task]
    la = peer.Laplace(network(outputs, bias), task, subset, structure, **options)
    la.fit(loader(*rows))
    return la


def ours(task, subset=None, bias=True, prior=None, likelihood=None, **options):
    default, outputs, rows = TASKS[task]
    model = lb.Model(network(outputs, bias), likelihood or default, prior)
    if subset is not None:
        model = model.restrict(subset)
    return lb.fit(model, loader(*rows), replace(AS_GIVEN, **options))


def assert_same(la, post):
    """The evidence, and the mean and variance of the outputs, agree to rounding."""
    close(post.log_evidence, la.log_marginal_likelihood(), 1e-6)
    mean, covariance = la._glm_predictive_distribution(X_NEW)
    predictive = post.predictive(X_NEW)
    close(predictive.output_mean, mean, 1e-6)
    close(predictive.output_variance, covariance.diagonal(dim1=1, dim2=2), 1e-6)


@each_task
@pytest.mark.parametrize("structure", ["full", "diag"])
@pytest.mark.parametrize("subset", ["all", "last_layer", "subnetwork"])
def test_subsets_and_structures(peer, task, structure, subset):
    indices = torch.tensor([0, 3, 9, 14, 20])
    options = {"subnetwork_indices": indices} if subset == "subnetwork" else {}
    restriction = {"all": None, "last_layer": "last_layer", "subnetwork": indices}[subset]
    assert_same(theirs(peer, task, subset, structure, **options), ours(task, restriction, structure=structure))


def test_the_default_noise_differs(peer):
    assert theirs(peer, "regression").sigma_noise == 1 and lb.Gaussian().beta == 10


@pytest.mark.parametrize(("backend", "curvature"), [("CurvlinopsGGN", "ggn"), ("CurvlinopsEF", "empirical_fisher")])
def test_the_noise_the_prior_and_the_backend(peer, backend, curvature):
    backend = getattr(peer.curvature, backend)
    la = theirs(peer, "regression", sigma_noise=0.5, prior_precision=3.0, prior_mean=0.25, backend=backend)
    post = ours("regression", prior=lb.Prior(3.0, mean=0.25), likelihood=lb.Gaussian(0.5**-2), curvature=curvature)
    assert_same(la, post)
    close(post.log_evidence_at(alpha=0.5, beta=2.0**-2), la.log_marginal_likelihood(0.5, 2.0), 1e-6)
    assert la.sigma_noise == 2 and post.beta == 4


@each_task
def test_more_rows(peer, task):
    more = loader(*(part[:15] for part in TASKS[task][2]))
    la = theirs(peer, task)
    la.fit(more, override=False)
    assert_same(la, ours(task).update(more, optimizer=None))


@each_task
@pytest.mark.parametrize(("prior_structure", "groups"), [("scalar", "all"), ("layerwise", "tensor")])
def test_tuning_by_the_evidence(peer, task, prior_structure, groups):
    la = theirs(peer, task)
    la.optimize_prior_precision(prior_structure=prior_structure, n_steps=400)
    post = ours(task, prior=lb.Prior(groups=groups))
    tuned = lb.tune(post, lb.Evidence(fixed="beta"))
    close(tuned.model.alpha / la.prior_precision, torch.ones_like(tuned.model.alpha), 0.01)
    assert tuned.beta == post.beta
    if task == "regression":
        assert lb.tune(post).beta != pytest.approx(post.beta, rel=0.1)


def test_predictions_of_values(peer):
    la, post = theirs(peer, "regression", "last_layer"), ours("regression", "last_layer")
    mean, variance = la(X_NEW, diagonal_output=True)
    predictive = post.predictive(X_NEW)
    close(predictive.output_mean, mean)
    close(predictive.output_variance, variance)
    close(predictive.variance, variance + 1)
    close(post.output_covariance(X_NEW), la(X_NEW, joint=True)[1])
    mean, variance = la(X_NEW, pred_type="nn", link_approx="mc", n_samples=2000)
    sampled = post.predictive(X_NEW, samples=2000)
    close(sampled.output_mean, mean, 0.1)
    close(sampled.output_variance, variance, 0.15)


def test_saving(peer, tmp_path):
    la = peer.Laplace(network(2), "regression", "all", "full")
    la.load_state_dict(theirs(peer, "regression").state_dict())
    lb.save(ours("regression"), tmp_path / "file")
    assert_same(la, lb.load(tmp_path / "file", net=network(2)))


@each_task
def test_kronecker_factors_agree_only_without_biases(peer, task):
    assert_same(theirs(peer, task, structure="kron", bias=False), ours(task, structure="kron", bias=False))
    with_biases = theirs(peer, task, structure="kron").log_marginal_likelihood()
    assert abs(ours(task, structure="kron").log_evidence - with_biases) > 0.01


def test_our_kronecker_factors_are_exact_on_the_last_layer_of_a_regression(peer):
    assert_same(theirs(peer, "regression", "last_layer"), ours("regression", "last_layer", structure="kron"))


def test_the_exact_hessian_is_clipped_only_here(peer):
    la = theirs(peer, "regression", backend=peer.curvature.CurvlinopsHessian)
    post = ours("regression", curvature="exact")
    values, vectors = torch.linalg.eigh(la.H)
    close(post.eigenvalues, values.flip(0), 1e-6)
    assert post.clipped > 0
    la.H = vectors * values.clamp(min=0) @ vectors.T
    assert_same(la, post)


@pytest.mark.filterwarnings("ignore:The smallest eigenvalue that LowRank kept")
def test_low_rank_is_of_the_exact_hessian(peer):
    """Its low-rank backend is not on PyPI, so its dense Hessian gives the eigenvalues."""
    assert "AsdfghjklHessian" in inspect.getsource(peer.LowRankLaplace.__init__)
    la = theirs(peer, "regression", backend=peer.curvature.CurvlinopsHessian)
    post = ours("regression", structure=lb.LowRank(10), curvature="exact")
    close(post.eigenvalues[:10], torch.linalg.eigvalsh(la.H).flip(0)[:10], 1e-4)


def test_our_class_probabilities_are_nearer_to_its_monte_carlo(peer):
    la = theirs(peer, "classification")
    sampled = la(X_NEW, link_approx="mc", n_samples=200_000)
    error = (ours("classification").predictive(X_NEW).probs - sampled).abs().max()
    assert error < 0.01 and error < (la(X_NEW) - sampled).abs().max()


def test_tuning_on_held_out_rows(peer):
    x, y = plane(60, 2, 2, seed=5)
    la, ignoring = theirs(peer, "regression"), theirs(peer, "regression")
    la.optimize_prior_precision()
    with pytest.warns(UserWarning, match="will be ignored"):
        ignoring.optimize_prior_precision(val_loader=loader(x, y))
    assert ignoring.prior_precision == la.prior_precision

    la.optimize_prior_precision(method="gridsearch", val_loader=loader(x, y), grid_size=17)
    mean, variance = la(x, diagonal_output=True)
    post = lb.tune(ours("regression"), lb.Evidence(fixed="beta"), validation=loader(x, y))
    assert post.beta == 1 and post.calibration.spread != 1
    assert post.predictive(x).log_prob(y).sum() > Normal(mean, (variance + 1).sqrt()).log_prob(y).sum()


def test_training_by_the_evidence(peer):
    defaults = {name: entry.default for name, entry in inspect.signature(peer.marglik_training).parameters.items()}
    expected = {"likelihood": "classification", "hessian_structure": "kron", "prior_structure": "layerwise"}
    expected |= {"prior_prec_init": 1, "sigma_noise_init": 1, "n_epochs": 300, "optimizer_cls": torch.optim.Adam}
    assert {name: defaults[name] for name in expected} == expected

    def model(net, beta=1.0, alpha=1.0):
        return lb.Model(net, lb.Gaussian(beta), lb.Prior(alpha, groups="tensor"))

    rows = loader(*wave(48))
    la, net, _, _ = peer.marglik_training(network(1, bias=False), rows, "regression", n_epochs=20)
    at_its_end = model(net, float(la.sigma_noise) ** -2, la.prior_precision)
    assert_same(la, lb.fit(at_its_end, rows, replace(AS_GIVEN, structure="kron")))
    post = lb.fit(model(network(1, bias=False)), rows, lb.Laplace(structure="kron"))
    assert post.log_evidence > la.log_marginal_likelihood()
