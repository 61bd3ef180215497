import pytest
import torch

import laplacebnn as lb
from laplacebnn.calibration.held_out import predict_rows
from laplacebnn.core import memory
from laplacebnn.data.batch import Batch
from laplacebnn.prediction.mixture import Mixture
from tests.problems import close

X = torch.linspace(-1, 1, 20, dtype=torch.float64)[:, None]
Y = 0.1 * torch.sin(50 * X)


@pytest.fixture(scope="module")
def posteriors():
    """Two lines, one near 0 and one near 10, with different noise."""
    models = [lb.Model(lb.mlp(1, (), 1, seed=0), lb.Gaussian(beta), lb.Prior(0.01)) for beta in (100.0, 25.0)]
    return [lb.fit(model, (X, Y + shift), lb.Laplace(tune=None)) for model, shift in zip(models, (0, 10))]


@pytest.mark.parametrize("weights", [None, (0.2, 0.8)])
def test_densities_draws_and_measurements_follow_the_weights(posteriors, weights):
    mixture = Mixture([post.linearised for post in posteriors], weights)
    shares = weights or (0.5, 0.5)
    y = Y + 10 * (X > 0)
    densities = sum(share * post.predictive(X).log_prob(y).exp() for share, post in zip(shares, posteriors))
    close(mixture.predictive(X, progress=False).log_prob(y), densities.log())
    assert tuple(weight for weight, _ in mixture.measurements(X)) == shares

    functions = mixture.sample_outputs(X, 4000, seed=0)[..., 0]
    is_second = functions > 5
    assert (is_second == is_second[:, :1]).all()  # a whole function comes from one member
    close(is_second[:2000].double().mean(), shares[1], 0.04)
    close(functions[is_second[:, 0]].T.cov() * 100, posteriors[1].output_covariance(X) * 100, 0.1)


def test_held_out_rows_keep_their_order_across_batches(posteriors, monkeypatch):
    members = [post.linearised for post in posteriors]
    batch = Batch(X, lb.Targets(Y))
    route = members[0].route(X)
    expected = torch.cat([member.held_out(batch, route).means for member in members])
    monkeypatch.setitem(memory.BATCH_NUMEL, "cpu", 7 * route.row_numel)
    parts = list(predict_rows(Mixture(members), [batch], route, leave_out=True))
    assert [len(y) for _, y in parts] == [7, 7, 6]
    close(torch.cat([mixture.means for mixture, _ in parts], 1), expected)
