"""How each heuristic is switched off, and on what it is tried."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import laplacebnn as lb
from benchmarks.safeguards import scenarios as run
from laplacebnn.evidence.safeguards import BestRound

SAFEGUARDS = "evidence.safeguards"


class LastRound(BestRound):
    def __call__(self, quadratic):
        stop = super().__call__(quadratic)
        if stop:
            self.best = quadratic
        return stop


#: By heuristic, a name within the package and the value that switches it off.
SWITCHES = {
    "beta ceiling": (f"{SAFEGUARDS}.beta_ceiling", lambda model, moments: 1e30),
    "retry": ("evidence.retry.retry_start", lambda *_: None),
    "test of the residuals": ("evidence.retry.leaves_structure", lambda *_: False),
    "steep retry": ("evidence.retry.RETRY_STEEPNESS", 1.0),
    "retry on weak signs": ("evidence.retry.FEW_ROWS", 1),
    "retry judged by leave-one-out": ("evidence.retry.MOST_GAMMA_SHARE", 0),
    "alpha ceiling": ("evidence.updates.LEAST_PRIOR_VARIANCE", 1e-30),
    "best round": (f"{SAFEGUARDS}.BestRound", LastRound),
    "tied alphas": (f"{SAFEGUARDS}.TIED_ROUNDS", 0),
    "single steps": (f"{SAFEGUARDS}.SINGLE_STEP_ROUNDS", 0),
    "patience": (f"{SAFEGUARDS}.PATIENCE", math.inf),
    "climb": (f"{SAFEGUARDS}.MAX_CLIMBS", 0),
    "loose tolerance": (f"{SAFEGUARDS}.LOOSE_TOLERANCE", 0),
    "prune": (f"{SAFEGUARDS}.NEEDED_INPUT", -math.inf),
    "secant step": (f"{SAFEGUARDS}.shorten_by_secant", lambda update: update),
    "EM form of beta": ("evidence.updates.em_beta", lambda old, count, gamma, squares: (count - gamma) / squares),
    "fading groups": ("evidence.updates.FADING_GAMMA", 0),
    "validation ties": ("calibration.validation.TIE", 0),
    "replay": ("laplace.replay.REPLAY_ROWS", 0),
    "temperature from 1 to 3": ("calibration.held_out.TRAINING_TEMPERATURES", (0.1, 10.0)),
    "first damping": ("optimize.gauss_newton.FIRST_DAMPING", 0.0),
    "L-BFGS after each step": ("optimize.gauss_newton.LBFGS_STEPS", 0),
    "momentum": ("optimize.gauss_newton.SLOW_PROGRESS", math.inf),
    "damping floor": ("optimize.gauss_newton.DAMPING_FLOOR", 0.0),
    "stall at kinks": ("optimize.gauss_newton.GaussNewtonState._allow_for_kinks", lambda self, remaining, _: remaining),
    "reorthogonalisation": ("optimize.solvers.RESIDUAL_NUMEL", 0),
    "Adam for kinks": ("optimize.automatic_optimizer", lambda problem: lb.CG()),
    "Adam's one batch": ("optimize.adam.FULL_BATCH_NUMEL", 0),
    "first descent": ("optimize.model_whitening.DESCENT_STEPS", 0),
    "reach": ("optimize.starting.REACH_SHARE", 0),
    "deep members": ("estimators.stacking.DEEP_ROWS", math.inf),
    "narrowing": ("estimators.deep_fitting.NARROWING", 0.0),
    "varying noise": ("estimators.deep_fitting.NOISE_EXPONENTS", (0.0,)),
    "three priors": ("estimators.evidence.GROUPS", ("all", "all", "all")),
    "refit with ARD": ("estimators.evidence.TRAILING", math.inf),
    "fewer classifiers": (
        "estimators.evidence.default_groups",
        lambda *_: ("ard", "all", "tensor"),
    ),
    "widening": ("estimators.evidence.MemberTrainer._widening", lambda *_: 1.0),
    "structure by size": ("estimators.evidence.choose_method", lambda *_, **__: lb.Laplace(calibrate=False)),
    "sign": ("estimators.preprocessing.canonical_sign", lambda *_: 1.0),
    "grid": ("estimators.preprocessing.GRID", 2.0**-200),
    "sorted rows": ("data.dataset._content_order", lambda table: torch.arange(len(table.y))),
}


class Experiment(NamedTuple):
    """Each of `heuristics` is switched off against one baseline, on `pairs` splits that take the tables in turn."""

    scenario: Callable
    tables: tuple[str, ...]
    heuristics: tuple[str, ...]
    rows: int = 200
    pairs: int = 10
    cap_seconds: float = 15.0
    score: Callable = run.held_out_log_likelihood


NARROW = ("airfoil", "kin8nm", "power", "mcycle", "snelson")
FIVE = ("airfoil", "kin8nm", "power", "hitters", "protein")
WITH_NOISE = tuple(f"{name}+noise" for name in NARROW)
CLASSES = ("credit", "pima", "ripley", "cancer")
RIPPLES = tuple(f"ripple on a {trend}" for trend in ("sine", "line", "rise", "vee"))
SHORT_ADAM = lb.Laplace(optimizer=lb.Adam(steps=100))

EXPERIMENTS = {
    "default": Experiment(
        run.fitting(hidden=50),
        ("diabetes", "hitters", "protein", "wine", "boston"),
        ("best round", "patience", "climb", "loose tolerance"),
        rows=350,
    ),
    "noisy": Experiment(run.fitting(hidden=50), ("diabetes",), ("best round", "climb"), rows=350),
    "little noise": Experiment(
        run.fitting(hidden=50), ("yacht", "energy"), ("best round", "loose tolerance"), 600, 8, 40
    ),
    "long valley": Experiment(run.fitting(hidden=50), ("airfoil",), ("momentum", "damping floor"), 400, 30, 20),
    "precise": Experiment(run.fitting(hidden=50), ("Friedman",), ("momentum", "damping floor"), 400, 26, 30),
    "ARD, little noise": Experiment(
        run.fitting(hidden=50, groups="ard"), ("energy", "yacht"), ("tied alphas",), 700, 8, 40
    ),
    "fixed point": Experiment(
        run.fitting(lb.Laplace(tune=lb.Evidence(keep="last")), hidden=10), NARROW, ("single steps",), pairs=40
    ),
    "sin 8x": Experiment(run.fitting(), ("sin 8x",), ("retry",)),
    "detail": Experiment(
        run.fitting(), ("chirp", "spikes", "stairs", "furrows"), ("test of the residuals", "steep retry"), 150, 24
    ),
    "ripples": Experiment(run.fitting(), RIPPLES, ("test of the residuals", "steep retry"), 150, 32),
    "few rows": Experiment(
        run.fitting(),
        ("chirp", "spikes", "stairs", "furrows", "concrete", "boston", *RIPPLES),
        ("retry on weak signs", "retry judged by leave-one-out"),
        rows=40,
        pairs=50,
    ),
    "little signal": Experiment(run.with_little_signal, ("faint slope",), ("alpha ceiling",), rows=50, pairs=20),
    "no noise": Experiment(run.fitting(hidden=()), ("plane",), ("beta ceiling",), rows=50),
    "ARD": Experiment(run.selecting_inputs, WITH_NOISE, ("prune",)),
    "linear ARD": Experiment(run.fitting(hidden=(), groups="ard"), WITH_NOISE, ("fading groups",)),
    "tune, ARD": Experiment(run.tuning(groups="ard"), WITH_NOISE, ("secant step",)),
    "tune, diag": Experiment(run.tuning(structure="diag"), FIVE, ("EM form of beta",), rows=30),
    "validation": Experiment(run.validating, FIVE, ("validation ties",), pairs=60),
    "leave-one-out": Experiment(
        run.leaving_one_out, ("iris species", "cultivars", "cancer"), ("temperature from 1 to 3",), rows=60, pairs=30
    ),
    "updates": Experiment(run.drifting, NARROW, ("replay",), pairs=20),
    "kron": Experiment(run.fitting(lb.Laplace(structure="kron"), hidden=10), NARROW, ("L-BFGS after each step",), 100),
    "rounding": Experiment(run.rounding, NARROW, ("reorthogonalisation",), 100),
    "L-BFGS": Experiment(run.fitting(lb.Laplace(optimizer="lbfgs")), FIVE, ("first damping",)),
    "ReLU": Experiment(run.fitting(hidden=50, activation="relu"), ("yacht", "energy"), ("Adam for kinks",), 600, 4, 40),
    "ReLU, CG": Experiment(
        run.fitting(lb.Laplace(optimizer="cg"), activation="relu"), NARROW, ("stall at kinks",), pairs=5, cap_seconds=5
    ),
    "ReLU, Adam": Experiment(run.fitting(SHORT_ADAM, activation="relu"), NARROW, ("Adam's one batch",)),
    "VI": Experiment(
        run.fitting(lb.VI("mean_field", learn_beta=True), hidden=10), NARROW, ("first descent",), 100, 5, 30
    ),
    "VI, little noise": Experiment(
        run.fitting(lb.VI("mean_field", learn_beta=True)), ("yacht", "energy"), ("first descent",), 250, 4, 40
    ),
    "mean field": Experiment(run.mean_field, ("concrete", "boston", "wine"), ("reach",), 400, 9, 60, run.elbo_per_row),
    "SVGD": Experiment(run.fitting(lb.SVGD(), hidden=10), ("concrete", "boston", "wine"), ("reach",), 150, 9, 60),
    "regressor": Experiment(run.estimating(), WITH_NOISE, ("three priors", "refit with ARD"), rows=150),
    "committee": Experiment(
        run.estimating(hidden="auto"),
        ("mcycle", "diabetes"),
        ("deep members", "varying noise"),
        300,
        8,
        40,
    ),
    "narrowing": Experiment(run.estimating(hidden="auto"), NARROW, ("narrowing",), 200, 25, 60),
    "calibration": Experiment(
        run.calibrating, ("airfoil", "kin8nm", "concrete", "power", "boston"), ("widening",), 300
    ),
    "classifier": Experiment(run.estimating(), CLASSES, ("fewer classifiers",), rows=150),
    "large classifier": Experiment(
        run.estimating(hidden=25, n_members=1), ("digits",), ("structure by size",), 1100, 2
    ),
    "other units": Experiment(run.repeating(run.in_other_units), ("yacht",), ("sign", "grid", "sorted rows"), 150, 3),
}
