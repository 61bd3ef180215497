"""A trained network is calibrated on its own training rows, whichever weights the posterior keeps free."""

from functools import cache

import pytest
import torch
from torch.nn import functional

import laplacebnn as lb
from laplacebnn.calibration import reference
from laplacebnn.likelihoods.general.calibration import Calibration
from tests.problems import close, randn

pytestmark = [
    pytest.mark.xdist_group("trained"),
    # With more weights than rows, an approximate structure's evidence cannot settle on a noise level.
    pytest.mark.filterwarnings("ignore:alpha and beta did not converge", "ignore:gamma = "),
]
KRON = lb.Laplace(structure="kron", optimizer=None)
X = randn(2200, 4).float()
Y = (2 * X[:, :1]).sin() + 0.5 * X[:, 1:2] * X[:, 2:3] + 0.3 * randn(2200, 1, seed=1).float()
LABELS = (X[:, 0] + X[:, 1] + 1.2 * randn(2200, seed=2) > 0).long()


@cache
def trained(rows, steps, classes=False):
    net = lb.mlp(4, (32, 32), 1 + classes, activation="relu", seed=0).float()
    loss, y = (functional.cross_entropy, LABELS) if classes else (functional.mse_loss, Y)
    adam = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(steps):
        adam.zero_grad()
        loss(net(X[:rows]), y[:rows]).backward()
        adam.step()
    return lb.Model(net, lb.Categorical() if classes else None)


def score(post, y=Y):
    return float(post.predictive(X[200:]).log_prob(y[200:]).mean())


def best_constant(model):
    residuals = Y[200:] - model.to_module()(X[200:]).detach()
    return float(torch.distributions.Normal(0, residuals.square().mean().sqrt()).log_prob(residuals).mean())


@pytest.mark.parametrize("structure, subset", [("kron", "last_layer"), ("kron", "*"), ("full", "*"), ("diag", "*")])
def test_numbers_score_as_well_as_the_best_constant_variance(structure, subset):
    model = trained(200, 100).restrict(subset)
    post, textbook = (
        lb.fit(model, (X[:200], Y[:200]), lb.Laplace(structure=structure, optimizer=None, calibrate=flag))
        for flag in (True, False)
    )
    assert score(post) > best_constant(model) - 0.1 > score(textbook)
    lower, upper = post.predictive(X[200:]).interval(0.95)
    assert 0.85 < ((lower < Y[200:]) & (Y[200:] < upper)).double().mean() < 0.99
    assert "epistemic variance times" in repr(post) and post.beta == textbook.beta
    assert score(lb.tune(textbook, leave_one_out=(X[:200], Y[:200]))) > best_constant(model) - 0.1


def test_kronecker_factors_stand_in_where_the_rows_are_many(monkeypatch):
    monkeypatch.setattr(reference, "MOST_ROWS", 150)
    monkeypatch.setattr(reference, "LEAST_SAMPLE", 100)
    model = trained(200, 100).restrict("last_layer")
    assert score(lb.fit(model, (X[:200], Y[:200]), KRON)) > best_constant(model) - 0.2


def test_weights_that_are_at_a_mode_keep_the_textbook_s_variance():
    data = (X[:150, :1].double(), X[:150, :1].double().sin() + 0.1 * randn(150, 1))
    at_mode = lb.fit(lb.Model(lb.mlp(1, 4, 1, seed=0)), data).model
    assert lb.fit(at_mode, data, lb.Laplace(optimizer=None)).calibration.noise is None


def test_layers_that_do_not_require_grad_have_not_seen_the_rows():
    net = trained(200, 100).to_module()
    net[:-1].requires_grad_(False)
    assert lb.fit(lb.Model(net), (X[200:600], Y[200:600]), KRON).calibration.epistemic == 1


def test_the_calibration_does_not_depend_on_how_the_rows_come():
    model = trained(200, 100).restrict("last_layer")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X[:200], Y[:200]), 32, shuffle=True)
    at_once, in_batches = (
        lb.fit(model, data, KRON).predictive(2 * X[:20]).std for data in ((X[:200], Y[:200]), loader)
    )
    close(in_batches, at_once, 1e-2)
    assert lb.fit(model, iter(loader), KRON).calibration == Calibration()


@pytest.mark.parametrize("subset", ["last_layer", "*"])
def test_noisy_labels_are_not_harmed(subset):
    model = trained(200, 100, classes=True).restrict(subset)
    post = lb.fit(model, (X[:200], LABELS[:200]), KRON)
    textbook = lb.fit(model, (X[:200], LABELS[:200]), lb.Laplace(structure="kron", optimizer=None, calibrate=False))
    # The last layer alone is far too sure, and all layers are about right.
    assert score(post, LABELS) > score(textbook, LABELS) + (0.1 if subset == "last_layer" else -0.03)


@pytest.mark.parametrize("classes", [False, True])
def test_a_network_that_has_memorised_its_rows_asks_for_validation(classes):
    rows = 100 if classes else 50
    with pytest.warns(lb.FitWarning) as caught:
        lb.fit(trained(rows, 200, classes), (X[:rows], (LABELS if classes else Y)[:rows]), KRON)
    assert any("memorised" in str(own.message) and "validation=" in str(own.message) for own in caught)


def test_a_standardised_fit_s_last_layer_is_calibrated_alike_in_any_units():
    def predicted(shift, scale):
        data = (shift + scale * X[:80, :1].double(), shift + scale * Y[:80].double())
        model = lb.fit(lb.Model(lb.mlp(1, 3, 1, seed=0)), data).model.restrict("last_layer")
        return lb.tune(lb.fit(model, data, KRON), leave_one_out=data).predictive(data[0]).std / scale

    close(predicted(1000.0, 50.0), predicted(0.0, 1.0), 1e-2)
