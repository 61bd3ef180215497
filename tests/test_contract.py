"""What every method's posterior promises."""

import pickle
import warnings
from functools import cache

import pytest
import torch

import laplacebnn as lb
from tests.problems import blobs, close, small_model, textbook_model, wave

pytestmark = pytest.mark.xdist_group("contract")
BRIEF = {"steps": 60}
METHODS = {
    "laplace": lb.Laplace(tune=None),
    **{
        family: lb.VI(family, **BRIEF)
        for family in ("mean_field", "full_rank", "planar", "radial", "hierarchical", "gp")
    },
    "score": lb.VI(estimator="score", **BRIEF),
    "svgd": lb.SVGD(10, **BRIEF),
    "hmc": lb.HMC(warmup=30, samples=20, max_leapfrog=8),
}
TASKS = {
    "values": (small_model(), wave(30)),
    "classes": (small_model(2, (4,), 3, lb.Categorical()), blobs(30)),
    "head": (lb.Model(lb.mlp(2, 4, 1, dtype=torch.float32, seed=0)).restrict("last_layer"), wave(30)),
}


def quietly(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lb.ConvergenceWarning)
        return lb.fit(*arguments, **options)


@cache
def fitted(method, task):
    return quietly(*TASKS[task], METHODS[method])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore:The network is far from linear")
def test_the_contract(method, task):
    (model, (x, y)), state = TASKS[task], torch.get_rng_state()
    weights, post = model.weights, fitted(method, task)
    assert torch.equal(model.weights, weights) and post.model.weights.shape == weights.shape
    assert isinstance(post.converged, bool) and len(post.history) and 2 < len(repr(post).splitlines()) < 10

    draws = post.sample(300, seed=1)
    assert draws.shape == (300, len(weights)) and draws.dtype == weights.dtype and not draws.requires_grad
    assert torch.equal(draws, post.sample(300, seed=1)) and not torch.equal(draws, post.sample(300, seed=2))

    pred = post.predictive(x)
    assert isinstance(pred, lb.Predictive) and pred.mean.shape == (30, 3 if task == "classes" else 1)
    assert torch.equal(pred.variance, post.predictive(x).variance) and (pred.epistemic_variance > 0).all()
    targets = pred.sample(20_000, seed=0)
    if task == "classes":
        targets = torch.eye(3)[targets]
    close(pred.variance, targets.var(0), 0.04)
    assert pred.log_prob(y).isfinite().all() and post.predictive(x, samples=7, seed=3).mean.shape == pred.mean.shape
    assert torch.equal(pickle.loads(pickle.dumps(post)).predictive(x).mean, pred.mean)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(AttributeError, match="immutable"):
        post.model = model


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_fixes_the_fit_whatever_holds_the_rows(method):
    model, (x, y) = TASKS["values"]
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y[:, 0]), batch_size=7)
    with torch.no_grad():
        again = quietly(model, loader, METHODS[method])
    assert torch.equal(again.sample(5, seed=0), fitted(method, "values").sample(5, seed=0))


@pytest.mark.parametrize("method", METHODS)
def test_a_density_has_samples_in_its_support_and_no_predictive(method):
    gamma = torch.distributions.Gamma(torch.tensor([3.0, 5.0]).double(), 1.0)
    density = lb.Density(lambda z: gamma.log_prob(z).sum(1), 2, support=gamma.support)
    post = quietly(density, method=METHODS[method])
    draws = post.sample(2000, seed=0)
    assert draws.shape == (2000, 2) and (draws > 0).all() and post.model is density
    close(draws.mean(0), gamma.mean, 0.25)
    # Laplace centres ln z on its mode, and the others on its mean. Without the Jacobian the first is 0.4 lower.
    expected = gamma.concentration.log() if method == "laplace" else gamma.concentration.digamma()
    assert (draws.log().mean(0) - expected).abs().max() < 0.1
    assert not hasattr(post, "predictive") and "density" in repr(post)


@pytest.mark.parametrize("method", ["laplace", "mean_field", "full_rank"])
def test_a_gaussian_posterior_agrees_with_itself(method):
    model, (x, y) = textbook_model(), wave(30)
    post = quietly(model, (x, y), METHODS[method])
    normal, draws = torch.distributions.MultivariateNormal(post.model.weights, post.covariance()), post.sample(20_000)
    close(post.log_prob(draws[:9]), normal.log_prob(draws[:9]))
    close(draws.T.cov(), post.covariance(), 0.05)
    close(torch.cat([part.flatten() for part in post.std().values()]), normal.stddev)
    some = post.sample(50, seed=4)
    fits = [
        torch.distributions.Normal(model.replace(weights=w).to_module()(x), 0.1**0.5).log_prob(y).sum() for w in some
    ]
    joint = torch.stack(fits) + torch.distributions.Normal(0, 1).log_prob(some).sum(1)
    close(post.elbo(samples=50, seed=4), (joint - normal.log_prob(some)).mean(), 1e-6)
    with pytest.raises(ValueError, match="data="):
        pickle.loads(pickle.dumps(post)).elbo()
    close(pickle.loads(pickle.dumps(post)).elbo(data=(x, y)), post.elbo())


class Checkpointed(torch.nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.net, self.reentrant = lb.mlp(2, 6, 1, seed=0), reentrant

    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.net[1:], self.net[0](x), use_reentrant=self.reentrant)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.slow
def test_a_checkpointed_network_gets_the_same_posterior(reentrant):
    post = quietly(lb.Model(Checkpointed(reentrant)), TASKS["values"][1], METHODS["mean_field"])
    x = TASKS["values"][1][0]
    close(post.predictive(x).mean, fitted("mean_field", "values").predictive(x).mean, 0.1)
