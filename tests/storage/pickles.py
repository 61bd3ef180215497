"""What users may pickle. `python -m tests.storage.pickles ARCHIVE` writes one of each, with what it answers."""

import json
import pickle
import sys
import warnings
import zipfile
from dataclasses import replace

import numpy as np
import torch

import laplacebnn as lb
from tests.storage import results
from tests.storage.results import COUNTS, CURVE, DENSITY, EVERY_RESULT, FRAME, LABELS, SIGMA, X, Y

SMALL = {"hidden": 2, "n_members": 1, "random_state": 0, "verbose": False}
AS_GIVEN = lb.Laplace(optimizer=None)
TWO_TARGETS = torch.stack([Y, X[:, 1]], 1)


class HeadFirst(torch.nn.Module):
    """The layer that is registered last is not the one that runs last."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(3, 1)
        self.body = torch.nn.Linear(2, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def regressor(y=Y, rows=30, **options):
    return lb.BayesianMLPRegressor(**SMALL | options).fit(FRAME[:rows], y[:rows])


def convolution(structure):
    layers = [torch.nn.Unflatten(1, (1, 2)), torch.nn.Conv1d(1, 2, 1), torch.nn.BatchNorm1d(2), torch.nn.Flatten()]
    net = torch.nn.Sequential(*layers, torch.nn.Linear(4, 3))
    method = lb.Laplace(curvature=lb.SampledFisher(1), structure=structure, optimizer=None)
    return lb.fit(lb.Model(net, lb.Categorical()), (X, LABELS), method)


def prediction(outputs, likelihood, y):
    return lb.fit(results.model(outputs, likelihood), (X, y), AS_GIVEN).predictive(X[:3])


def raw_prediction(name):
    return results.made(name).predictive(results.raw_table(3))


def every_option():
    methods = [lb.Laplace(structure=lb.Nystrom(3), tune=lb.Evidence(learn="a")), lb.Adam(), lb.LBFGS(), lb.LowRank(2)]
    likelihoods = [lb.Gaussian(2.0), lb.StudentT(), lb.LogNormal(), lb.NegativeBinomial(), lb.Categorical()]
    return [*methods, *likelihoods, lb.MostUncertain(2), lb.SampledFisher(), lb.Parameter(1.0, bounds=(0, 2))]


def reports():
    posterior = results.made("curve")
    scores = lb.compare({"curve": posterior}, (FRAME, Y))
    return [posterior.parameters(), posterior.calibration, posterior.history[-1], lb.check(posterior), scores]


#: By name, how to make it.
PICKLED = {name: make for name, (make, _) in EVERY_RESULT.items()} | {
    "regressor_kron": lambda: regressor(structure="kron"),
    "regressor_diag": lambda: regressor(structure="diag"),
    "regressor_low_rank": lambda: regressor(structure=lb.LowRank(3)),
    "regressor_dual": lambda: regressor(rows=12, hidden=4),
    "regressor_two_targets": lambda: regressor(TWO_TARGETS, random_state=np.random.RandomState(0)),
    "regressor_unfitted": lambda: lb.BayesianMLPRegressor(**SMALL, structure=lb.LowRank(3)),
    "classifier_labels": lambda: lb.BayesianMLPClassifier(**SMALL).fit(FRAME, (X > 0).numpy()),
    "lda_vb": lambda: lb.variational.LDA(2, method="vb", random_state=0).fit(COUNTS),
    "lda_online": lambda: lb.variational.LDA(2, total_samples=30, random_state=0).partial_fit(COUNTS),
    "convolution_kron": lambda: convolution("kron"),
    "convolution_full": lambda: convolution("full"),
    "empirical_fisher": lambda: results.values(lb.Laplace(curvature="empirical_fisher", optimizer=None)),
    "model": lambda: lb.Model(HeadFirst(), lb.Poisson()).restrict("last_layer").replace(alpha=3.0),
    "density": lambda: DENSITY,
    "options": lambda: [lb.Laplace(optimizer=lb.CG()), lb.VI("planar"), lb.HMC(), lb.SVGD(), lb.Prior(2.0)],
    "ranking": lambda: lb.rank_models({"small": results.model()}, (X, Y), AS_GIVEN),
    "prediction_of_a_committee": lambda: regressor(n_members=2).predictive(FRAME[:3]),
    "prediction_of_classes": lambda: prediction(3, lb.Categorical(), LABELS),
    "prediction_of_labels": lambda: prediction(1, lb.Bernoulli(), X[:, 0] > 0),
    "prediction_of_noise": lambda: prediction(2, lb.HeteroscedasticGaussian(), Y),
    "prediction_of_your_own": lambda: prediction(1, results.Waiting(), Y.abs()),
    "prediction_of_logs": lambda: prediction(1, lb.LogNormal(), Y),
    "prediction_of_amounts": lambda: raw_prediction("regressor_positive"),
    "prediction_of_counts": lambda: raw_prediction("regressor_count"),
    "prediction_of_deep_classes": lambda: raw_prediction("classifier_deep"),
    "model_of_a_curve": lambda: CURVE,
    "network_of_a_curve": lambda: (CURVE.to_module(), lb.Gaussian(), CURVE.prior),
    "wide_network": lambda: (lb.wide(2, 1, features=8),),
    "all_named": lambda: results.values(lb.Laplace(), parameters={"*": results.PRIOR}),
    "targets": lambda: lb.Targets(Y, weight=(Y > 0.5) * SIGMA, sigma=SIGMA, right_censored=Y > 2),
    "every_option": every_option,
    "reports": reports,
    "surrogate": lambda: lb.Surrogate(X[:9], Y[:9, None]),
}


def made(name):
    if name in EVERY_RESULT:
        return results.made(name)
    with warnings.catch_warnings(), torch.random.fork_rng():
        warnings.simplefilter("ignore", lb.FitWarning)
        torch.manual_seed(0)
        return PICKLED[name]()


def answers(value):
    """Numbers, or for options their text, that depend on all that the object holds."""
    if isinstance(value, lb.Predictive):
        return torch.cat([value.mean, value.variance]).flatten().tolist()
    if hasattr(value, "num_outputs"):
        return value.posterior(X[20:23]).variance.flatten().tolist()
    if isinstance(value, lb.Targets):
        post = lb.fit(results.model(), (X, value), lb.Laplace(optimizer=None, calibrate=False))
        # The recorded answers take beta as known.
        return results.answers(type(post)(post.quadratic, post.method, replace(post.info, uncertainty=None)))
    if isinstance(value, tuple):
        return answers(lb.Model(*value))
    if isinstance(value, lb.Model):
        return results.answers(lb.fit(value, (X, LABELS), lb.Laplace(optimizer=None, tune=None)))
    if isinstance(value, lb.Density):
        return results.answers(lb.fit(value))
    if hasattr(value, "best"):
        return results.answers(value.posteriors[value.best])
    if isinstance(value, list) or (hasattr(value, "get_params") and not hasattr(value, "n_features_in_")):
        return repr(value)
    return results.answers(value)


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive:
        for name in PICKLED:
            value = made(name)
            # Answering first fills the caches, which a pickle may hold too.
            archive.writestr(f"{name}.json", json.dumps(answers(value)))
            archive.writestr(f"{name}.pkl", pickle.dumps(value))
