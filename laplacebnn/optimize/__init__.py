"""The search for w_MAP. Each optimiser is one file, and this is the table of their names."""

from typing import Any

from laplacebnn.core.errors import check_choice
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.adam import Adam
from laplacebnn.optimize.base import Optimizer
from laplacebnn.optimize.gauss_newton import CG
from laplacebnn.optimize.lbfgs import LBFGS
from laplacebnn.optimize.least_squares import LevenbergMarquardt

OPTIMIZERS = {"cg": CG(), "lbfgs": LBFGS(), "adam": Adam()}
_DEFAULT_ONLY = {"least_squares": LevenbergMarquardt()}


def check_optimizer(option: Any) -> None:
    if not isinstance(option, Optimizer):
        check_choice("optimizer", option, ("auto", *OPTIMIZERS, None))


def as_optimizer(option: str | Optimizer, problem: Problem) -> Optimizer:
    """Return the object that `Laplace(optimizer=option)` stands for on this problem."""
    defaults = problem.model.defaults
    if option == "auto":
        return automatic_optimizer(problem) if defaults.optimizer is None else _DEFAULT_ONLY[defaults.optimizer]
    if not defaults.takes_other_optimizers:
        raise ValueError('A curve has its own search, which suits parameters in any units. Use optimizer="auto".')
    return option if isinstance(option, Optimizer) else OPTIMIZERS[option]


def automatic_optimizer(problem: Problem) -> Optimizer:
    """Return conjugate gradients, or Adam for a non-smooth network, where Gauss-Newton steps stall at the kinks."""
    return Adam() if problem.network_info.nonsmooth else CG()
