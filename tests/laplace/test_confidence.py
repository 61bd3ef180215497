"""A trained classifier stays as sure as it is accurate, and still doubts what it has not seen."""

from functools import cache

import pytest
import torch
from sklearn.datasets import load_wine
from torch.nn import functional

import laplacebnn as lb
from tests.problems import blobs, close, randn, small_model, wave

pytestmark = pytest.mark.xdist_group("confidence")
KRON = lb.Laplace(structure="kron", optimizer=None)
X, Y = map(torch.tensor, load_wine(return_X_y=True))
X = (X - X.mean(0)) / X.std(0)
TRAIN = (X[::2], Y[::2])


@cache
def trained(outputs):
    net = lb.mlp(13, (32, 32), outputs, activation="relu", seed=0)
    adam = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(100):
        adam.zero_grad()
        logits = net(X[::2])
        if outputs == 1:
            functional.binary_cross_entropy_with_logits(logits[:, 0], (Y[::2] == 1).double()).backward()
        else:
            functional.cross_entropy(logits, Y[::2]).backward()
        adam.step()
    return lb.Model(net, lb.Bernoulli() if outputs == 1 else lb.Categorical())


@pytest.mark.parametrize("structure", ["kron", "diag", "full"])
@pytest.mark.parametrize("outputs", [1, 3])
def test_confidence_matches_accuracy_and_doubt_grows_far_away(structure, outputs):
    y = Y == 1 if outputs == 1 else Y
    post, textbook = (
        lb.fit(trained(outputs), (X[::2], y[::2]), lb.Laplace(structure=structure, optimizer=None, calibrate=flag))
        for flag in (True, False)
    )
    scores = lb.compare({"default": post, "textbook": textbook}, (X[1::2], y[1::2]))
    assert scores["default"]["calibration_error"] < 0.06 and scores["textbook"]["calibration_error"] > 0.12
    assert scores["default"]["log_likelihood"] > scores["textbook"]["log_likelihood"] + 0.1
    far, near = (post.predictive(x).mutual_information().mean() for x in (8 * randn(100, 13), X[1::2]))
    assert far > 2 * near
    assert "logits times" in repr(post) and "textbook" in repr(textbook)
    close(post.covariance("4.bias"), textbook.covariance("4.bias"))


def test_a_memorised_training_set_is_not_taken_for_certainty():
    assert lb.fit(trained(3), TRAIN, KRON).predictive(X[::2]).probs.amax(1).mean() < 0.995
    assert trained(3).to_module()(X[::2]).softmax(1).amax(1).mean() > 0.999


def test_the_temperature_does_not_depend_on_how_the_rows_come(tmp_path):
    x, y = TRAIN[0].repeat(4, 1) + 0.01 * randn(356, 13), TRAIN[1].repeat(4)
    post = lb.fit(trained(3), (x, y), KRON)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 50, shuffle=True)
    in_two_steps = lb.tune(lb.fit(trained(3), loader, lb.Laplace(structure="kron", optimizer=None, tune=None)))
    close(in_two_steps.calibration.temperature, post.calibration.temperature, 1e-3)
    lb.save(post, tmp_path / "file")
    assert lb.tune(lb.load(tmp_path / "file")).calibration == post.calibration


def test_moderation_at_a_true_mode_is_left_as_it_is():
    assert lb.fit(small_model(2, (), 3, lb.Categorical()), blobs(60)).calibration.temperature == 1


def test_sampled_weights_warn_only_where_the_network_is_far_from_linear():
    post = lb.fit(trained(3), TRAIN, KRON)
    with pytest.warns(lb.FitWarning, match="sampled weights"):
        post.predictive(X, samples=100)
    lb.fit(trained(3).restrict("last_layer"), TRAIN, KRON).predictive(X, samples=100)
    x, y = wave(400)
    lb.fit(small_model(hidden=1), (x, y)).predictive(x, samples=100)
