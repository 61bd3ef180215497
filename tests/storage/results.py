"""One small result of each kind. `python -m tests.storage.results FOLDER` writes the newest, with their answers."""

import json
import math
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from torch.distributions import Normal, constraints

import laplacebnn as lb

X = torch.linspace(-2, 2, 60, dtype=torch.float64).view(30, 2).mul(torch.tensor([1.0, 7.0])).sin()
Y = X[:, 0].exp() + 0.1 * (50 * X[:, 1]).sin()
LABELS = (X[:, 0] > 0).long() + (X[:, 1] > 0.5).long()
FRAME = pd.DataFrame(X.numpy(), columns=["höhe", "tensor"])
COUNTS = (X.abs() * 4).long().repeat(1, 3).numpy() * [1, 0, 2, 1, 0, 3]


class Skip(torch.nn.Module):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.body, self.norm, self.head = torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1)
        self.activation = activation
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.head(x + self.activation(self.norm(self.body(x))))


class Waiting(lb.Likelihood):
    def distribution(self, output):
        return torch.distributions.Exponential((-output).exp())


class Skewed(lb.Likelihood):
    tuned_parameters = ("shape",)

    def __init__(self, shape):
        self.shape = shape

    def distribution(self, output):
        return torch.distributions.Gamma(self.shape, self.shape * (-output).exp())


def model(outputs=1, likelihood=None, hidden=3, **prior):
    return lb.Model(lb.mlp(2, hidden, outputs, seed=0), likelihood, lb.Prior(**prior))


def values(method, **options):
    return lb.fit(model(**options), (X, Y), method)


def raw_table(rows):
    index = np.arange(rows)
    columns = {
        "size": np.sin(index).round(3),
        "holes": np.where(index % 7 == 0, np.nan, np.cos(index**2).round(3)),
        "colour": np.array(["red", "grün", None])[index % 3],
        "day": np.datetime64("2020-01-01") + 11 * index,
        "empty": np.nan,
    }
    return pd.DataFrame(columns)


def committee(estimator, transform):
    """A fit with deep members, all narrowed so that its file is small."""
    table = raw_table(66)
    y = table["size"] + (table["colour"] == "red") + 0.3 * np.sin(table.index**3)
    with (
        mock.patch("laplacebnn.estimators.deep_passes.WIDTH", 3),
        mock.patch("laplacebnn.estimators.deep_training.STEPS", (60, 60)),
        mock.patch("laplacebnn.estimators.stacking.HIDDEN", ()),
    ):
        return estimator.set_params(random_state=0).fit(table, transform(y))


def gamma_log_prob(z):
    return (3 * z.log() - z).sum(1)


def switch_log_prob(z):
    return z[:, 0] - z[:, 1].square()


DENSITY = lb.Density(gamma_log_prob, 2, support=constraints.positive)
SWITCHES = lb.Density(switch_log_prob, 2, support=[constraints.boolean, constraints.real])
PRIOR = Normal(0.0, 1.0)
SMALL = {"hidden": 2, "random_state": 0}
#: By name: how to make it, and the code that `load` is given.
RESULTS = {
    "laplace_full": (lambda: lb.tune(values(lb.Laplace(), groups="ard"), leave_one_out=(X, Y)), {}),
    "laplace_dual": (lambda: values(lb.Laplace(tune=None), hidden=8, likelihood=lb.StudentT(dof=5)), {}),
    "laplace_exact": (lambda: values(lb.Laplace(curvature="exact", optimizer=None), mean=0.1), {}),
    "laplace_low_rank": (lambda: values(lb.Laplace(structure=lb.LowRank(9), optimizer="lbfgs", tune=None)), {}),
    "laplace_adam": (lambda: values(lb.Laplace(optimizer=lb.Adam(steps=20, max_steps=2), tune=None)), {}),
    "laplace_diag": (
        lambda: lb.fit(model(3, lb.Categorical()).restrict([0, 3, 10]), (FRAME, LABELS), lb.Laplace(structure="diag")),
        {},
    ),
    "laplace_kron_own_code": (
        lambda: lb.fit(lb.Model(Skip(), Waiting()), (X, Y.abs()), lb.Laplace(structure="kron", optimizer=None)),
        {"net": Skip(), "likelihood": Waiting()},
    ),
    "laplace_density": (lambda: lb.fit(DENSITY), {"density": DENSITY}),
    **{
        f"vi_{family}": (lambda family=family: values(lb.VI(family, steps=20, learn_beta=True)), {})
        for family in ("mean_field", "full_rank", "radial", "gp")
    },
    "vi_planar_on_a_flow": (lambda: values(lb.VI("planar", base=values(lb.VI("radial", steps=9)), steps=9)), {}),
    "vi_discrete": (lambda: lb.fit(SWITCHES, method=lb.VI(steps=20)), {"density": SWITCHES}),
    "vi_hierarchical": (lambda: lb.fit(SWITCHES, method=lb.VI("hierarchical", steps=20)), {"density": SWITCHES}),
    "svgd": (lambda: values(lb.SVGD(5, steps=20)), {}),
    "hmc": (lambda: values(lb.HMC(warmup=20, samples=10, max_leapfrog=4)), {}),
    "vae": (lambda: lb.variational.VAE(2, likelihood="gaussian", posterior="planar", hidden=4, steps=20).fit(X), {}),
    "likelihood_free": (
        lambda: lb.variational.LikelihoodFree(PRIOR, lambda t: t + torch.randn_like(t), steps=100).fit(Y),
        {"prior": PRIOR},
    ),
    "regressor": (lambda: lb.BayesianMLPRegressor(**SMALL).fit(FRAME, 5 * Y + 3), {}),
    "classifier": (lambda: lb.BayesianMLPClassifier(**SMALL).fit(FRAME, np.array(["ä", "b", "7"])[LABELS]), {}),
    "lda": (lambda: lb.variational.LDA(2, doc_topic_prior="auto", random_state=0).fit(COUNTS), {}),
}
SIGMA = 0.2 + X[:, 1].abs()


def saturating(x, top, slopes, floor):
    return top * torch.sigmoid(x @ slopes) + floor


CURVE = lb.curve(
    saturating,
    {
        "top": lb.Parameter(1.0, bounds=(0, 50)),
        "slopes": lb.Parameter([1.0, 1.0], prior=torch.distributions.Normal(0.0, 2.0), bounds=(-3, None)),
        "floor": lb.Parameter(0.1, fixed=True),
    },
)
NAMED = lb.Prior(
    parameters={"2.bias": torch.distributions.Uniform(-9.0, 9.0), "0.bias": torch.distributions.StudentT(4.0)}
)
#: The kinds whose layout is new in format 2.
RESULTS_2 = {
    "known_noise": (lambda: lb.fit(model(likelihood=lb.Gaussian(math.inf)), (X, lb.Targets(Y, sigma=SIGMA))), {}),
    "limits": (lambda: lb.fit(model(), (X, lb.Targets(Y.clamp(min=0.5), weight=SIGMA, left_censored=Y < 0.5))), {}),
    "weighted_kron": (lambda: lb.fit(model(), (X, lb.Targets(Y, weight=SIGMA)), lb.Laplace(structure="kron")), {}),
    "log_normal": (lambda: lb.fit(model(likelihood=lb.LogNormal()), (X, Y)), {}),
    "negative_binomial": (lambda: lb.fit(model(likelihood=lb.NegativeBinomial()), (X, COUNTS[:, 5] ** 2)), {}),
    "regressor_positive": (lambda: committee(lb.BayesianMLPRegressor(target="positive"), np.exp), {}),
    "regressor_count": (lambda: committee(lb.BayesianMLPRegressor(target="count"), lambda y: np.exp(y).round()), {}),
    "classifier_deep": (lambda: committee(lb.BayesianMLPClassifier(class_weight={True: 2}), lambda y: y > 1), {}),
    "curve": (lambda: lb.fit(CURVE, (FRAME, Y)), {"function": saturating}),
    "curve_hmc": (lambda: lb.fit(CURVE, (FRAME, Y), lb.HMC(warmup=20, samples=10)), {"function": saturating}),
    "named_priors": (lambda: lb.fit(lb.Model(model().network, prior=NAMED), (X, Y)), {}),
    "wide": (lambda: lb.fit(lb.Model(lb.wide(2, 1, features=16)), (FRAME, Y)), {}),
    "regressor_wide": (lambda: lb.BayesianMLPRegressor(random_state=0).fit(FRAME[:12], Y[:12]), {}),
    "ekfac": (lambda: lb.fit(model(), (X, Y), lb.Laplace(structure="ekfac", optimizer=None)), {}),
    "nystrom": (lambda: lb.fit(model(), (X, Y), lb.Laplace(structure=lb.Nystrom(4), optimizer=None)), {}),
    "matrix_free": (lambda: lb.fit(model(), (X, Y), lb.Laplace(structure="matrix_free", optimizer=None)), {}),
    "auto_subnetwork": (
        lambda: lb.fit(model().restrict(lb.MostUncertain(5)), (X, Y), lb.Laplace(structure="auto")),
        {},
    ),
    "own_parameter": (lambda: lb.fit(model(likelihood=Skewed(1.0)), (X, Y)), {"likelihood": Skewed(1.0)}),
}
EVERY_RESULT = RESULTS | RESULTS_2


def made(name):
    with warnings.catch_warnings(), torch.random.fork_rng():
        warnings.simplefilter("ignore", lb.FitWarning)
        torch.manual_seed(0)
        return EVERY_RESULT[name][0]()


def answers(result):
    """Numbers that depend on all that the result holds."""
    if hasattr(result, "predictive"):
        is_raw = "colour" in getattr(result, "feature_names_in_", ())
        predictive = result.predictive(raw_table(3).assign(colour=["red", "new", None]) if is_raw else FRAME[:3])
        evidence = result.gamma.sum() if "matrix-free" in str(result) else getattr(result, "log_evidence", 0.0)
        parts = [predictive.mean, predictive.variance, [evidence]]
    elif hasattr(result, "components_"):
        parts = [result.transform(COUNTS[:3]), result.history_[-1:]]
    elif hasattr(result, "encode"):
        parts = [result.log_prob(X[:3]), result.encode(X[:3])]
    else:
        parts = [result.sample(5, seed=0)]
    return np.concatenate([np.ravel(np.asarray(part)) for part in parts]).tolist()


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {name: made(name) for name in RESULTS_2}
    for name, result in results.items():
        lb.save(result, folder / f"{name}.safetensors")
    lines = (f"{json.dumps(name)}: {json.dumps(answers(result))}" for name, result in results.items())
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
