"""The block algebra beside one dense Gaussian over all the rows, which shares no code with it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, special, stats

import laplacebnn as lb

PRIOR_STD = 4.0
ROWS = 90


def line(x, a, b):
    return a + b * x


def model(likelihood=None, a=None, b=None, **options):
    prior = torch.distributions.Normal(0.0, PRIOR_STD)
    parameters = {"a": lb.Parameter(0.0, prior, by_group=a), "b": lb.Parameter(0.0, prior, by_group=b)}
    return lb.curve(line, parameters, likelihood, **options)


# The training rows come first. Of the others, two are of known groups and one is of a new one.
RANDOM = np.random.default_rng(0)
GROUP = np.append(RANDOM.choice(9, ROWS, p=np.arange(1, 10) / 45), [8, 3, 99])
X = RANDOM.normal(1, 1, ROWS + 3)
STEPS = np.append(RANDOM.permutation(ROWS + 30)[:ROWS], [ROWS + 31, ROWS + 33, -2])
IN_GROUP = np.array([(GROUP[:row] == GROUP[row]).sum() for row in range(ROWS + 3)]) * 4 // 3
PLACES = RANDOM.uniform(0, 10, (ROWS + 3, 2))
SIGMA = np.append(RANDOM.uniform(0.1, 0.4, ROWS), [0, 0, 0])
SAME = GROUP[:, None] == GROUP
DESIGN = np.c_[np.ones(ROWS + 3), X]


def by_lag(positions, *coefficients):
    """The autocorrelations, from the stationary covariance of the process's state."""
    transition = np.vstack([coefficients, np.eye(len(coefficients))[:-1]])
    state = linalg.solve_discrete_lyapunov(transition, np.diag(np.arange(len(coefficients)) == 0))
    lags = abs(positions[:, None] - positions)
    table = [(np.linalg.matrix_power(transition, lag) @ state)[0, 0] for lag in range(lags.max() + 1)]
    return np.array(table)[lags] / state[0, 0]


def matern(positions, nu, length, white):
    positions = positions.reshape(len(positions), -1)
    s = math.sqrt(2 * nu) * np.linalg.norm(positions[:, None] - positions, axis=2) / length + 1e-30
    return (1 - white) * 2 ** (1 - nu) / special.gamma(nu) * s**nu * special.kv(nu, s) + white * np.eye(len(s))


def effects(a, b, correlation=0.0):
    return SAME * (DESIGN @ [[a * a, correlation * a * b], [correlation * a * b, b * b]] @ DESIGN.T)


WHITE = np.eye(ROWS + 3)
KNOWN = SIGMA[:, None] * by_lag(STEPS, 0.9) * SIGMA


class Case(NamedTuple):
    model: lb.Model
    links: dict
    #: The covariance of all rows about the line, given the values of `hyperparameters` in their order.
    covariance: Callable
    truth: tuple


CASES = {
    "correlated effects": Case(
        model(a="pooled", b="pooled"),
        {"group": GROUP},
        lambda a, b, correlation, noise: effects(a, b, correlation) + noise**2 * WHITE,
        (1.5, 0.8, 0.3, 0.4),
    ),
    "uncorrelated effects with sigma": Case(
        model(a="pooled", b="pooled", correlated=False),
        {"group": GROUP, "sigma": SIGMA},
        lambda a, b, noise: effects(a, b) + np.diag(noise**2 + SIGMA**2),
        (1.5, 0.8, 0.4),
    ),
    "AR(2) with gaps": Case(
        model(lb.Gaussian(correlation=lb.AR(2))),
        {"position": STEPS},
        lambda first, second, noise: noise**2 * by_lag(STEPS, first, second),
        (1.0, -0.4, 0.5),
    ),
    "AR(1) with sigma": Case(
        model(lb.Gaussian(correlation=lb.AR(1))),
        {"position": STEPS, "sigma": SIGMA},
        lambda first, noise: noise**2 * by_lag(STEPS, first) + np.diag(SIGMA**2),
        (0.7, 1.0),
    ),
    "a pooled slope and AR(1) within groups": Case(
        model(lb.Gaussian(correlation=lb.AR(1)), b="pooled"),
        {"group": GROUP, "position": IN_GROUP},
        lambda b, first, noise: effects(0, b) + noise**2 * SAME * by_lag(IN_GROUP, first),
        (1.0, 0.5, 0.5),
    ),
    "position alone": Case(
        model(),
        {"position": PLACES[:, 0]},
        lambda length, white, noise: noise**2 * matern(PLACES[:, 0], 0.5, length, white),
        (0.8, 0.2, 1.0),
    ),
    "Matern(1.2) in the plane": Case(
        model(lb.Gaussian(correlation=lb.Matern(1.2))),
        {"position": PLACES},
        lambda length, white, noise: noise**2 * matern(PLACES, 1.2, length, white),
        (2.0, 0.2, 1.0),
    ),
    "an offset and Matern(2.5) within groups": Case(
        model(lb.Gaussian(correlation=lb.Matern(2.5))),
        {"group": GROUP, "position": PLACES[:, 0]},
        lambda a, length, white, noise: effects(a, 0) + noise**2 * SAME * matern(PLACES[:, 0], 2.5, length, white),
        (3.0, 1.0, 0.1, 0.7),
    ),
    "a known covariance": Case(model(), {"covariance": KNOWN}, lambda noise: KNOWN + noise**2 * WHITE, (0.3,)),
}


def training_links(case):
    return {name: own[:ROWS, :ROWS] if name == "covariance" else own[:ROWS] for name, own in case.links.items()}


def simulate(case):
    root = np.linalg.cholesky(case.covariance(*case.truth)[:ROWS, :ROWS])
    return DESIGN[:ROWS] @ [1, 2] + root @ np.random.default_rng(1).normal(size=ROWS)


def dense(case, y, values):
    """Return the log evidence, and the means and variances of the two parameters and of the three further rows."""
    prior = PRIOR_STD**2 * np.eye(2)
    joint = np.block(
        [[prior, prior @ DESIGN.T], [DESIGN @ prior, DESIGN @ prior @ DESIGN.T + case.covariance(*values)]]
    )
    seen = 2 + np.arange(ROWS)
    wanted = [0, 1, -3, -2, -1]
    regression = np.linalg.solve(joint[seen][:, seen], joint[seen][:, wanted]).T
    variances = (joint[wanted][:, wanted] - regression @ joint[seen][:, wanted]).diagonal()
    return stats.multivariate_normal(cov=joint[seen][:, seen]).logpdf(y), regression @ y, variances


@pytest.mark.parametrize("name", CASES)
def test_the_fit_is_the_dense_one(name):
    case = CASES[name]
    y = simulate(case)
    post = lb.fit(case.model, (X[:ROWS], lb.Targets(y, **training_links(case))))
    values = np.array([row["estimate"] for row in post.hyperparameters().values()])
    log_evidence, means, variances = dense(case, y, values)
    assert post.converged
    assert post.log_evidence == pytest.approx(log_evidence, abs=1e-5)

    # The hyperparameters' covariance, and how the means and the variances follow them, by differences.
    steps = 1e-3 * np.eye(len(values))
    ahead, behind = ([dense(case, y, values + sign * step) for step in steps] for sign in (1, -1))
    gradient, mean_slopes, variance_slopes = (
        np.array([(a[part] - b[part]) / 2e-3 for a, b in zip(ahead, behind)]) for part in range(3)
    )
    corners = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [
        [sum(i * j * dense(case, y, values + i * a + j * b)[0] for i, j in corners) for a in steps] for b in steps
    ]
    covariance = np.linalg.inv(-np.array(hessian) / 4e-6)
    assert gradient @ covariance @ gradient < 1e-5
    variances = variances + np.einsum("an,ab,bn->n", mean_slopes, covariance, mean_slopes)
    dofs = 2 * variances**2 / np.einsum("an,ab,bn->n", variance_slopes, covariance, variance_slopes)
    half_widths = stats.t.ppf(0.975, dofs) * np.sqrt(variances)

    rows = post.parameters().values()
    predictive = post.predictive(X[ROWS:], **{name: case.links[name][ROWS:] for name in post.links})
    lower, upper = predictive.interval()
    assert [row["estimate"] for row in rows] + predictive.mean.flatten().tolist() == pytest.approx(means, abs=1e-5)
    assert post.covariance().diagonal().numpy() == pytest.approx(variances[:2], rel=2e-3)
    found = [(row["upper"] - row["lower"]) / 2 for row in rows] + ((upper - lower) / 2).flatten().tolist()
    assert found == pytest.approx(half_widths, rel=5e-3)
    densities = stats.t.logpdf(1.0, dofs, means, np.sqrt(variances))[2:]
    assert predictive.log_prob(np.ones(3)).numpy() == pytest.approx(densities, rel=0.03)


@pytest.mark.parametrize("likelihood", [lb.Gaussian(correlation=lb.AR(2)), lb.Gaussian()], ids=["AR", "Matern"])
def test_a_long_series_is_conditioned_on_all_that_matters(likelihood):
    random = np.random.default_rng(0)
    t = np.sort(random.permutation(600)[:450])
    wanted = np.array([-3, *np.setdiff1d(np.arange(600), t)[::15], 604])
    y = np.linalg.cholesky(matern(t, 0.5, 40, 0.5)) @ random.normal(size=450)
    post = lb.fit(lb.curve(lambda x, a: a + 0 * x, {"a": 0.0}, likelihood), (t, lb.Targets(y, position=t)))
    *values, _ = (row["estimate"] for row in post.hyperparameters().values())
    both = np.append(t, wanted)
    correlation = by_lag(both, *values) if likelihood.correlation else matern(both, 0.5, *values)
    level = float(post.model.weights)
    expected = level + correlation[450:, :450] @ np.linalg.solve(correlation[:450, :450], y - level)
    assert post.predictive(wanted, position=wanted).mean.flatten().numpy() == pytest.approx(expected, abs=1e-6)


def test_separate_parameters_are_those_of_one_long_vector():
    group = GROUP[:ROWS] % 4
    x = X[:ROWS] ** 2
    y = (1 + group) * np.exp(-0.4 * x) + np.random.default_rng(1).normal(0, 0.1, ROWS)
    height = {"prior": torch.distributions.LogNormal(0.0, 1.0)}
    rate = lb.Parameter(1.0, bounds=(0, 5))
    parameters = {"height": lb.Parameter(1.0, by_group="separate", **height), "rate": rate}
    post = lb.fit(
        lb.curve(lambda x, height, rate: height * (-rate * x).exp(), parameters), (x, lb.Targets(y, group=group))
    )

    def written_out(x, height, rate):
        return height[x[:, 1].long()] * (-rate * x[:, 0]).exp()

    whole = lb.fit(
        lb.curve(written_out, {"height": lb.Parameter(np.ones(4), **height), "rate": rate}), (np.c_[x, group], y)
    )
    assert post.log_evidence == pytest.approx(whole.log_evidence, abs=1e-4)
    assert post.beta == pytest.approx(whole.beta, rel=1e-4)
    assert post.parameters()["rate"] == pytest.approx(whole.parameters()["rate"], rel=1e-3)
    assert post.by_group("height")[2] == pytest.approx(whole.parameters()["height[2]"], rel=1e-3)
    assert post.parameters()["height"] == pytest.approx(whole.derived(lambda height: height.mean()), rel=1e-3)
    found, expected = post.predictive([1.0], group=[3]), whole.predictive([[1.0, 3.0]])
    torch.testing.assert_close((found.mean, found.std), (expected.mean, expected.std), rtol=2e-3, atol=0)


def test_a_linear_network_has_the_evidence_of_a_dense_gaussian():
    y = simulate(CASES["correlated effects"])
    outputs = np.c_[y, np.roll(y, 1) * 0.1 + GROUP[:ROWS] % 3]
    network = lb.Model(lb.mlp(1, (), 2, seed=0).double(), prior=lb.Prior(1.0))
    post = lb.fit(network, (X[:ROWS], lb.Targets(outputs, group=GROUP[:ROWS])))
    values = [row["estimate"] for row in post.hyperparameters().values()]

    def log_evidence(alpha, *values):
        covariances = (DESIGN @ DESIGN.T / alpha + effects(values[c], 0) + values[2 + c] ** 2 * WHITE for c in (0, 1))
        return sum(stats.multivariate_normal(cov=own[:ROWS, :ROWS]).logpdf(y) for own, y in zip(covariances, outputs.T))

    point = np.array([float(post.alpha), *values])
    assert post.log_evidence == pytest.approx(log_evidence(*point), abs=1e-6)
    assert all(log_evidence(*point * (1 + step)) < post.log_evidence for step in 0.01 * np.r_[np.eye(5), -np.eye(5)])


def test_counts_have_the_marginal_likelihood_of_quadrature():
    random = np.random.default_rng(0)
    counts = random.poisson(np.exp(1.5 + 0.3 * X + random.normal(0, 0.6, 100)[GROUP]))[:ROWS]
    post = lb.fit(model(lb.Poisson(), a="pooled"), (X[:ROWS], lb.Targets(counts, group=GROUP[:ROWS])))
    u = np.linspace(-6, 6, 400)[:, None]

    def log_joint(weights):
        outputs = DESIGN[:ROWS] @ weights + post.hyperparameters()["sd(a)"]["estimate"] * u
        by_group = stats.poisson.logpmf(counts, np.exp(outputs)) @ (GROUP[:ROWS, None] == np.arange(9))
        marginal = special.logsumexp(by_group + stats.norm.logpdf(u), 0, b=u[1] - u[0]).sum()
        return marginal + stats.norm.logpdf(weights, 0, PRIOR_STD).sum()

    weights = post.model.weights.numpy()
    root = np.linalg.cholesky(post.covariance().numpy())
    # The joint mode of the weights and the effects is 0.05 of a standard deviation off.
    assert [(log_joint(weights + step) - log_joint(weights - step)) / 0.2 for step in 0.1 * root.T] == pytest.approx(
        [0, 0], abs=0.005
    )
    assert post.log_evidence == pytest.approx(log_joint(weights) + np.log(math.tau * np.linalg.det(root)), abs=0.05)


@settings(max_examples=3)
@given(st.sampled_from(["correlated effects", "a pooled slope and AR(1) within groups"]), st.integers(0, 99))
def test_the_order_of_the_rows_and_the_names_of_the_groups_change_nothing(name, seed):
    case = CASES[name]
    y = lb.Targets(simulate(case), **training_links(case))
    random = np.random.default_rng(seed)
    order, names = random.permutation(ROWS), random.permutation(list("abcdefghi"))
    renamed = lb.Targets(y.values, group=names[y.group], position=y.position)[order]
    first, second = lb.fit(case.model, (X[:ROWS], y)), lb.fit(case.model, (X[order], renamed))
    assert first.hyperparameters() == second.hyperparameters()
    assert first.by_group("b")[4] == second.by_group("b")[names[4]]
