"""Error bars and hyperparameters for neural networks, by the Laplace approximation and the evidence."""

import importlib
from typing import Any

from laplacebnn import variational
from laplacebnn.checking import check
from laplacebnn.comparison import compare, rank_models
from laplacebnn.core.errors import ConvergenceWarning, FitWarning
from laplacebnn.core.saving import legacy
from laplacebnn.curvature.structures.low_rank import LowRank
from laplacebnn.curvature.structures.nystrom import Nystrom
from laplacebnn.curvature.types import SampledFisher
from laplacebnn.data.distributed import Shard
from laplacebnn.data.targets import Targets
from laplacebnn.each.fitting import fit_each
from laplacebnn.evidence.loop import Evidence, Round
from laplacebnn.fitting import fit
from laplacebnn.integrations.arviz import to_arviz
from laplacebnn.laplace.method import Laplace
from laplacebnn.laplace.tuning import tune
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.bernoulli import Bernoulli
from laplacebnn.likelihoods.beta import Beta
from laplacebnn.likelihoods.binomial import Binomial
from laplacebnn.likelihoods.categorical import Categorical
from laplacebnn.likelihoods.correlations import AR, Matern
from laplacebnn.likelihoods.gamma import Gamma
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.heteroscedastic import HeteroscedasticGaussian
from laplacebnn.likelihoods.log_normal import LogNormal
from laplacebnn.likelihoods.negative_binomial import NegativeBinomial
from laplacebnn.likelihoods.ordinal import Ordinal
from laplacebnn.likelihoods.poisson import Poisson
from laplacebnn.likelihoods.student_t import StudentT
from laplacebnn.likelihoods.weibull import Weibull
from laplacebnn.likelihoods.zero_inflated import ZeroInflated
from laplacebnn.mcmc.method import HMC
from laplacebnn.mcmc.posterior import ChainDiagnostics
from laplacebnn.model.curve import Parameter, curve
from laplacebnn.model.density import Density
from laplacebnn.model.model import Model
from laplacebnn.networks.formula_module import Formula
from laplacebnn.networks.mlp import mlp
from laplacebnn.networks.subsets import MostUncertain
from laplacebnn.networks.wide import Wide, wide
from laplacebnn.optimize.adam import Adam
from laplacebnn.optimize.gauss_newton import CG
from laplacebnn.optimize.lbfgs import LBFGS
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.priors.named import Bounded
from laplacebnn.priors.prior import Prior
from laplacebnn.questions.mixing import mix
from laplacebnn.questions.rows import influence, leave_one_out
from laplacebnn.questions.sums import effect, total
from laplacebnn.selection import select
from laplacebnn.shipping.export import export
from laplacebnn.storage import load, save
from laplacebnn.variational.method import VI
from laplacebnn.variational.svgd import SVGD

__all__ = [
    "AR",
    "CG",
    "HMC",
    "LBFGS",
    "SVGD",
    "VI",
    "Adam",
    "BayesianMLPClassifier",
    "BayesianMLPRegressor",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "ConvergenceWarning",
    "Density",
    "Evidence",
    "FitWarning",
    "Gamma",
    "Gaussian",
    "HeteroscedasticGaussian",
    "Laplace",
    "Likelihood",
    "LogNormal",
    "LowRank",
    "Matern",
    "Model",
    "MostUncertain",
    "NegativeBinomial",
    "Nystrom",
    "Ordinal",
    "Parameter",
    "Poisson",
    "Predictive",
    "Prior",
    "SampledFisher",
    "Shard",
    "StudentT",
    "Targets",
    "Weibull",
    "ZeroInflated",
    "check",
    "compare",
    "curve",
    "effect",
    "export",
    "fit",
    "fit_each",
    "influence",
    "leave_one_out",
    "load",
    "mix",
    "mlp",
    "rank_models",
    "save",
    "select",
    "to_arviz",
    "total",
    "tune",
    "variational",
    "wide",
]

_NAMED_BY_PICKLES = {kind.__name__: kind for kind in (Bounded, Calibration, Formula, Round, Wide)}
legacy.install_old_paths(globals() | _NAMED_BY_PICKLES | {"Health": ChainDiagnostics})


def __getattr__(name: str) -> Any:
    """Import the estimators, the plots and the surrogate on first use, since their libraries are slow to load."""
    if name in ("BayesianMLPClassifier", "BayesianMLPRegressor"):
        return getattr(importlib.import_module("laplacebnn.estimators.supervised"), name)
    if name == "Surrogate":
        return importlib.import_module("laplacebnn.integrations.botorch").Surrogate
    if name == "plots":
        return importlib.import_module("laplacebnn.plots")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
