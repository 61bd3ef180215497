"""Leaving rows out, against statsmodels and real refits."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import torch

import laplacebnn as lb
from tests.problems import blobs, close, wave
from tests.questions.test_sums import DESIGN, TARGETS, X, Y, plane

RANDOM = np.random.default_rng(1)
GROUP = RANDOM.permutation(60) % 10


def columns(post, data):
    return lb.influence(post, data).to_frame().to_numpy(copy=True).T


@pytest.mark.parametrize("weight", [None, RANDOM.uniform(0.3, 1, 60)])
def test_a_linear_models_rows_are_statsmodels(weight):
    data = (X, lb.Targets(Y, weight=weight))
    root = np.ones(60) if weight is None else np.sqrt(weight)
    fitted = sm.OLS(root * Y, root[:, None] * DESIGN).fit()
    peer = fitted.get_influence()
    post = pickle.loads(
        pickle.dumps(
            lb.fit(
                plane(None if weight is None else lb.Gaussian(1 / fitted.scale)),
                data,
                lb.Laplace() if weight is None else lb.Laplace(tune=None),
            )
        )
    )
    for found, expected in zip(
        columns(post, data), (peer.hat_matrix_diag, peer.resid_studentized, peer.cooks_distance[0])
    ):
        close(found, expected, 1e-6)
    close(Y - lb.leave_one_out(post, data).mean[:, 0].numpy(), peer.resid_press / root, 1e-6)


def test_a_logistic_models_rows_are_statsmodels():
    likelihood, _, y = TARGETS["logistic"]
    post = lb.fit(plane(likelihood), (X, y))
    peer = sm.GLM(y, DESIGN, sm.families.Binomial()).fit().get_influence()
    for found, expected in zip(
        columns(post, (X, y)), (peer.hat_matrix_diag, peer.resid_studentized, peer.cooks_distance[0])
    ):
        close(found, expected, 1e-4)
    close(lb.leave_one_out(post, (X, y)).output_mean[:, 0], (DESIGN * peer.params_one).sum(1), 1e-4)
    # Two classes by the softmax are the same model.
    softmax = lb.fit(
        lb.Model(lb.mlp(2, (), 2, seed=0), lb.Categorical(), lb.Prior(1e-7)), (X, y), lb.Laplace(tune=None)
    )
    close(columns(softmax, (X, y)), abs(columns(post, (X, y))), 1e-3)


def test_a_networks_rows_agree_with_refits():
    x, y = wave(50)
    method = lb.Laplace(tune=None)
    post = lb.fit(lb.Model(lb.mlp(2, 4, 1, seed=0), lb.Gaussian(100.0), lb.Prior(1.0)), (x, y), method)
    found = lb.leave_one_out(post, (x, y))
    moves = (found.mean - post.predictive(x).mean)[:, 0]
    rows = moves.abs().argsort()[-8:]
    refits = [
        lb.fit(post.model, (x[kept], y[kept]), method).predictive(x[~kept])
        for kept in torch.arange(50) != rows[:, None]
    ]
    errors = found.mean[rows, 0] - torch.cat([own.mean[0] for own in refits])
    assert (errors / moves[rows]).abs().median() < 0.35
    assert (errors / found.std[rows, 0]).abs().max() < 1
    close(found.std[rows].median(), torch.cat([own.std for own in refits]).median(), 0.1)
    close(columns(post, (x, y))[0].sum(), post.gamma.sum(), 1e-6)


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
def test_a_wrong_label_stands_out(structure):
    x, y = blobs()
    row = int(x[:, 0].argmax())
    y[row] = 1
    post = lb.fit(lb.Model(lb.mlp(2, (), 3, seed=0), lb.Categorical()), (x, y), lb.Laplace(structure=structure))
    assert lb.leave_one_out(post, (x, y)).log_prob(y).argmin() == row
    assert repr(lb.influence(post, (x, y))).splitlines()[1].split()[0] == str(row)


def test_the_copies_of_a_row_leave_together():
    x, y = wave(30)
    model = lb.Model(lb.mlp(2, (), 1, seed=0))
    twice = x.repeat(2, 1), y.repeat(2, 1)
    close(
        lb.leave_one_out(lb.fit(model, twice), twice).mean[30:],
        lb.leave_one_out(lb.fit(model, (x, y)), (x, y)).mean,
        1e-4,
    )


def generalised_least_squares(covariance, y, rest, rows):
    """Return the mean and the variance of these rows given the rest, under a flat prior on the weights."""
    gain = np.linalg.solve(covariance[rest][:, rest], covariance[rest][:, rows]).T
    fitted = sm.GLS(y[rest], DESIGN[rest], covariance[rest][:, rest]).fit()
    left = DESIGN[rows] - gain @ DESIGN[rest]
    variance = (
        covariance[rows][:, rows] - gain @ covariance[rest][:, rows] + left @ fitted.normalized_cov_params @ left.T
    )
    return gain @ y[rest] + left @ fitted.params, variance.diagonal(), fitted


@pytest.mark.parametrize("kind", ["group", "position", "both"])
def test_whole_groups_or_rows_of_a_series_are_left_out(kind):
    position = RANDOM.permutation(60) * 1.0
    y = Y + 2 * RANDOM.normal(size=10)[GROUP] * (kind != "position") + np.sin(position / 6) * (kind != "group")
    links = {"group": GROUP, "position": position}
    data = (X, lb.Targets(y, **(links if kind == "both" else {kind: links[kind]})))
    post = lb.fit(plane(), data)
    node = post._conditioned.nodes[0]
    covariance = np.eye(60) / node.betas
    if kind != "group":
        covariance += (
            (1 - np.eye(60)) * lb.Matern().kernel(node.correlation, 60)(abs(position - position[:, None])) / node.betas
        )
    if kind != "position":
        covariance = (covariance + node.spread) * (GROUP[:, None] == GROUP)
    found = lb.leave_one_out(post, data)
    whole = sm.GLS(y, DESIGN, covariance).fit()
    rows = np.arange(60) == 7 if kind == "position" else GROUP == 3
    mean, variance, fitted = generalised_least_squares(covariance, y, ~rows, rows)
    close(found.mean[rows, 0], mean, 1e-4)
    close(
        found.output_variance[rows, 0]
        + (found.aleatoric_variance[rows, 0] if kind == "position" else 1 / node.betas[0]),
        variance,
        0.02,
    )
    step = fitted.params - whole.params
    close(columns(post, data)[2][rows][0], step @ np.linalg.solve(whole.normalized_cov_params, step) / 3, 1e-3)
    with pytest.raises(ValueError, match="not the fit's own: its error"):
        lb.influence(post, (X[::-1].to_numpy(), data[1]))


def test_models_are_ranked_with_their_score():
    x, y = wave(40)
    table = lb.rank_models(
        {"line": lb.Model(lb.mlp(2, (), 1, seed=0)), "network": lb.Model(lb.mlp(2, 3, 1, seed=0))}, (x, y)
    )
    by_row = lb.leave_one_out(table.posteriors["line"], (x, y)).log_prob(y)
    close([table["line"]["leave_one_out"], table["line"]["leave_one_out_se"]], [by_row.sum(), 40**0.5 * by_row.std()])
    assert table["network"]["leave_one_out"] > table["line"]["leave_one_out"] + 10


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X[:50], Y[:50]), "it has 50 targets, not 60"),
        ((X, Y[::-1].copy()), "its error is"),
        ((X, lb.Targets(Y, group=GROUP)), "it has a group"),
    ],
)
def test_other_rows_are_refused(data, message):
    with pytest.raises(ValueError, match=f"not the fit's own: {message}"):
        lb.leave_one_out(lb.fit(plane(), (X, Y)), data)
