"""The ways in which the library is run.

A scenario takes a split and a seed, prepares with every heuristic on, and returns the job to time. The job returns
something with a `predictive`, or raises `FailedFitError`.
"""

import numpy as np

import laplacebnn as lb
from benchmarks.safeguards.cases import NOISE_COLUMNS


class FailedFitError(Exception):
    """The fit ran, but did not do what it is for. Its argument is the fit, which is still scored."""


def held_out_log_likelihood(fitted, split):
    return float(fitted.predictive(split.x_test).log_prob(split.y_test).mean())


def elbo_per_row(fitted, split):
    return float(fitted.elbo()) / len(split.x)


def make_model(split, seed, hidden=20, groups="all", activation="tanh"):
    network = lb.mlp(split.x.shape[1], hidden, split.classes or 1, activation=activation, seed=seed)
    return lb.Model(network, lb.Categorical() if split.classes else lb.Gaussian(), lb.Prior(groups=groups))


def fit(model, split, method=None):
    return lb.fit(model, (split.x, split.y), method, progress=False)


def fitting(method=None, **model_options):
    """One network, fitted by this method."""
    return lambda split, seed: lambda: fit(make_model(split, seed, **model_options), split, method)


def mean_field(split, seed):
    """Mean-field VI from a Laplace fit, at its alpha and beta."""
    model = fit(make_model(split, seed, hidden=50), split).model
    return lambda: fit(model, split, lb.VI("mean_field"))


def selecting_inputs(split, seed):
    """ARD on a table with useless columns. It fails if it leaves over a quarter of them switched on."""

    def job():
        posterior = fit(make_model(split, seed, hidden=10, groups="ard"), split)
        noise_gamma = posterior.gamma[: split.x.shape[1]][-NOISE_COLUMNS:]
        if (noise_gamma > 0.5).sum() > NOISE_COLUMNS / 4:
            raise FailedFitError(posterior)
        return posterior

    return job


def with_little_signal(split, seed):
    """A line or a network. It fails if its band is under half as wide as that of the targets' mean alone."""

    def job():
        posterior = fit(make_model(split, seed, hidden=10 if seed % 2 else ()), split)
        if posterior.predictive(split.x).epistemic_variance.mean() < 0.5**2 / posterior.beta / len(split.x):
            raise FailedFitError(posterior)
        return posterior

    return job


def trained(split, seed, structure="full", **model_options):
    """Return a posterior at alpha = 1 and beta = 10, as for a network that was trained elsewhere."""
    model = fit(make_model(split, seed, **model_options), split, lb.Laplace(tune=None)).model
    return fit(model, split, lb.Laplace(structure=structure, optimizer=None, tune=None))


def tuning(**options):
    """The evidence at fixed weights."""

    def scenario(split, seed):
        posterior = trained(split, seed, **options)
        return lambda: lb.tune(posterior, progress=False)

    return scenario


def validating(split, seed):
    """A quarter of the rows choose alpha and beta. It fails if alpha runs off, so that the error bars vanish."""
    cut = len(split.x) // 4
    posterior = trained(split._replace(x=split.x[cut:], y=split.y[cut:]), seed)

    def job():
        tuned = lb.tune(posterior, validation=(split.x[:cut], split.y[:cut]), progress=False)
        if tuned.alpha.max() > 1e8:
            raise FailedFitError(tuned)
        return tuned

    return job


def leaving_one_out(split, seed):
    posterior = fit(make_model(split, seed, hidden=10), split)
    return lambda: lb.tune(posterior, leave_one_out=(split.x, split.y), progress=False)


def drifting(split, seed):
    """A fit on 40% of the rows and three updates, with the rows in the order of the first input."""
    rows = len(split.x)
    first, *later = np.split(np.argsort(split.x[:, 0]), [2 * rows // 5, 3 * rows // 5, 4 * rows // 5])
    start = fit(make_model(split, seed), split._replace(x=split.x[first], y=split.y[first]))

    def job():
        posterior = start
        for batch in later:
            posterior = posterior.update((split.x[batch], split.y[batch]), progress=False)
        return posterior

    return job


def fit_estimator(split, seed, hidden=10, **options):
    kind = lb.BayesianMLPClassifier if split.classes else lb.BayesianMLPRegressor
    return kind(hidden, verbose=False, random_state=seed, **options).fit(split.x, split.y)


def estimating(**options):
    return lambda split, seed: lambda: fit_estimator(split, seed, **options)


def calibrating(split, seed):
    """The calibration of a regressor of the default width. It fails if its 95% intervals cover under 91%."""

    def job():
        estimator = fit_estimator(split, seed, hidden=50, n_members=1)
        lower, upper = (end.numpy() for end in estimator.predictive(split.x_test).interval(0.95))
        if ((lower < split.y_test) & (split.y_test < upper)).mean() < 0.91:
            raise FailedFitError(estimator)
        return estimator

    return job


def repeating(change):
    """Two fits of one table in two forms. They fail if their means differ by more than rounding would explain."""

    def scenario(split, seed):
        other = change(split)

        def job():
            first, second = (fit_estimator(form, seed, hidden=30, n_members=1) for form in (split, other))
            if np.abs(first.predict(split.x_test) - second.predict(other.x_test)).max() > 1e-9:
                raise FailedFitError(first)
            return first

        return job

    return scenario


def rounding(split, seed):
    """Two searches whose inputs differ by rounding, as a sum over shards does. They fail if their weights differ."""

    def job():
        method = lb.Laplace(structure="kron", tune=None)
        forms = (split, split._replace(x=split.x * (1 + 1e-15)))
        first, second = (fit(make_model(split, seed, hidden=6), form, method) for form in forms)
        if (first.model.weights - second.model.weights).abs().max() > 1e-6:
            raise FailedFitError(first)
        return first

    return job


def in_other_units(split):
    """Negated, scaled and shifted, with the rows reversed."""
    return split._replace(x=32 - 1.8 * split.x[::-1], y=split.y[::-1].copy(), x_test=32 - 1.8 * split.x_test)
