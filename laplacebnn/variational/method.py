"""Variational inference, as a method for `fit`."""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import check_choice
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import Method
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.diagnostics.underfitting import beta_of_missed_signal, check_fit
from laplacebnn.model.base import BaseModel
from laplacebnn.model.joints import make_log_joint
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.model.model import Model
from laplacebnn.optimize.model_whitening import DESCENT_STEPS
from laplacebnn.optimize.starting import find_whitening
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational.auxiliary import AuxiliaryApproximation, auxiliary_bound
from laplacebnn.variational.family import Approximation, Family
from laplacebnn.variational.flows import FlowFamily, Planar, Radial
from laplacebnn.variational.gaussian import DiagonalGaussian, FullRank, GaussianApproximation, MeanField
from laplacebnn.variational.hierarchical import GaussianProcess, Hierarchical
from laplacebnn.variational.objectives import MeanFieldElbo, closed_form, pathwise, score_function
from laplacebnn.variational.posterior import VariationalPosterior
from laplacebnn.variational.refining import flow_on
from laplacebnn.variational.training import WINDOW, Run, Schedule, check_options, cooling_steps, train

FAMILIES: dict[str, Any] = {
    family.name: family for family in (MeanField, FullRank, Planar, Radial, Hierarchical, GaussianProcess)
}
#: The copies of q's parameters in memory: themselves, their gradient, Adam's two moments, and the forward pass's.
WORKING_COPIES = 8
#: The most coordinates for which the default family is full rank, whose cost grows as their square.
MAX_FULL_RANK = 500
#: The same where the whitening leaves correlations for Adam to find, or where only the score function guides it.
MAX_SLOW_FULL_RANK = 50
UNDERFITTING_REMEDY = "Use Laplace, SVGD or HMC, or give VI fewer weights: a smaller network, or its last layer."


@loadable_option
@dataclass(frozen=True)
class VI(Method):
    """Variational inference: find the member of a family that maximises the ELBO, by Adam on minibatches.

    The ELBO is E_q[ln p(D, w) - ln q(w)] = ln p(D) - KL(q || p(w | D)) (PRML 10.2), so raising it brings q nearer the
    posterior. The result is a `VariationalPosterior`.

    Parameters
    ----------
    family : "auto", "mean_field", "full_rank", "planar", "radial", "hierarchical", "gp", or an object
        The form of q, such as `Planar(32)`. Each name stands for a class in `lb.variational`, with its default options.
        "auto" is full rank for up to 500 continuous coordinates, or up to 50 with hidden units or the score function.
        Otherwise it is mean field. The posterior's `family` is the one that was taken.
    base : optional
        For a flow: the distribution that it starts from and refines. It is a fitted posterior, or anything with
        `sample` and `log_prob`.
    learn_beta : bool
        Choose the noise precision by the ELBO too. If the ELBO takes a clear signal for noise, the fit is repeated
        at the precision of the mode's cross-validated residuals.
    estimator : {"auto", "single_sample", "score"}
        How the ELBO's gradient is estimated. "auto" reparameterises, with a closed-form KL where there is one, and
        takes the score function where there is no gradient. "single_sample" is ln p - ln q at one draw.
    samples, batch_size : int, optional
        The draws and the rows of one step. By default they follow from the problem.
    steps : int, optional
        The length of the run. By default it stops once it has converged.
    learning_rate : float, optional
        Adam's step size, in units of the posterior's standard deviation. By default it follows from the family.

    Examples
    --------
    >>> target = lb.Density(lambda z: -(z - 3).square().sum(1) / 2, 2)
    >>> post = lb.fit(target, method=lb.VI("mean_field", steps=400))
    >>> post.sample(1000, seed=0).mean(0).round().tolist(), round(post.final_elbo, 1)  # ln Z is 1.84
    ([3.0, 3.0], 1.8)
    """

    family: Any = "auto"
    _: KW_ONLY
    base: Any = field(default=None, repr=False)
    learn_beta: bool = False
    estimator: str = "auto"
    samples: int | None = None
    batch_size: int | None = None
    steps: int | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.family, Family):
            check_choice("family", self.family, ("auto", *FAMILIES), "or an object such as lb.variational.Planar(32)")
            if self.family != "auto":
                object.__setattr__(self, "family", FAMILIES[self.family]())
        check_choice("estimator", self.estimator, ("auto", "single_sample", "score"))
        check_options(self.learning_rate, samples=self.samples, batch_size=self.batch_size, steps=self.steps)
        if self.base is not None and not isinstance(self.family, FlowFamily):
            raise ValueError('Only a flow has a base. Use VI("planar", base=...) or VI("radial", base=...).')
        if self.base is not None and not (hasattr(self.base, "sample") and hasattr(self.base, "log_prob")):
            raise TypeError(
                f"base needs sample and log_prob, as a Laplace posterior has. It is a {type(self.base).__name__}."
            )

    def run(self, model: Any, data: Any, progress: bool) -> VariationalPosterior:
        self._check(model)
        log_joint = make_log_joint(model, data, self.batch_size)
        self._check_samples(log_joint)
        start = log_joint.model
        q = self._initial_q(log_joint)
        untrained = copy.deepcopy(q.state_dict()) if self.base is not None else None
        run = self._train(q, log_joint, progress)
        # A run that is shorter than one descent to the mode is not worth a check that takes several.
        is_checked = log_joint.problem is not None and "signal" in model.defaults.checks
        if self.learn_beta and is_checked and len(run.history) >= DESCENT_STEPS:
            assert log_joint.problem is not None
            beta = beta_of_missed_signal(start, log_joint.problem, log_joint.model.betas)
            if beta is not None:
                return replace(self, learn_beta=False).run(start.replace(beta=beta), log_joint.problem, progress)
        elbo = _final_elbo(q, log_joint)
        if untrained is not None:
            elbo = _undo_training_unless_better(q, log_joint, untrained, elbo)
        family = self._choose_family(log_joint)
        posterior = VariationalPosterior(log_joint.model, family, q, q.mean(), elbo, run.converged, run.history)
        posterior.provenance.problem = log_joint.problem
        if run.converged:
            check_fit("VI", log_joint, q.sample, q.whitening.loc, UNDERFITTING_REMEDY)
        return posterior

    def _choose_family(self, log_joint: LogJoint) -> Family:
        """Return the family that was named, or else full rank wherever it serves at a small cost."""
        if isinstance(self.family, Family):
            return self.family
        if log_joint.model.discrete_ranges:
            return MeanField()
        is_slow = log_joint.nonlinear or self.estimator == "score" or not log_joint.has_gradient
        limit = MAX_SLOW_FULL_RANK if is_slow else MAX_FULL_RANK
        return FullRank() if len(log_joint.start) <= limit else MeanField()

    def _check(self, model: BaseModel) -> None:
        """Refuse, before any work, a model that these options cannot fit."""
        # "auto" can fit whatever mean field can.
        family = self.family if isinstance(self.family, Family) else MeanField()
        if model.discrete_ranges and not family.supports_discrete:
            raise ValueError(f'The {family.name} family is continuous. Use "mean_field" or "hierarchical".')
        if self.learn_beta and not (isinstance(model, Model) and model.likelihood.has_beta):
            raise ValueError("learn_beta needs a likelihood that has a finite beta: Gaussian, StudentT or LogNormal.")
        size = model.unconstrained_dim
        needed = WORKING_COPIES * model.dtype.itemsize * family.numel(size)
        what = f"The {family.name} family on {size:,} weights"
        check_memory(needed, model.device, what, 'Use VI("mean_field"), or restrict the model.')

    def _check_samples(self, log_joint: LogJoint) -> None:
        """Refuse more draws in one step than memory holds."""
        if self.samples is None:
            return
        point = log_joint.start
        needed = self.samples * (WORKING_COPIES * point.nbytes + log_joint.activation_numel * point.element_size())
        check_memory(needed, point.device, f"A step of VI with {self.samples:,} samples", "Lower samples.")

    def _initial_q(self, log_joint: LogJoint) -> Approximation:
        if self.base is not None:
            return flow_on(self.base, self.family, log_joint)
        whitening = self._find_whitening(log_joint)
        ranges = log_joint.model.discrete_ranges
        q = self._choose_family(log_joint).build(whitening, ranges)
        if ranges:
            q.start_discrete_at(log_joint.start[len(whitening.loc) :])
        return q

    def _find_whitening(self, log_joint: LogJoint) -> Whitening:
        """Return the whitening. With `learn_beta`, alternate it with beta until beta moves by less than about 2x."""
        dense = self._choose_family(log_joint).dense_whitening
        whitening = find_whitening(log_joint, dense)
        if not self.learn_beta:
            return whitening
        for _ in range(4):
            previous = log_joint.model.betas
            log_joint.fit_beta(whitening(whitening.noise(4, paired=True)))
            if (log_joint.model.betas / previous).log().abs().max() < 0.7:
                break
            whitening = find_whitening(log_joint, dense)
        return whitening

    def _train(self, q: Approximation, log_joint: LogJoint, progress: bool) -> Run:
        estimate_elbo, draws = self._choose_estimator(q, log_joint)
        schedule = self._schedule(log_joint)
        # Re-estimating beta reads all the rows, so it is done at most about once in each pass over them.
        windows_per_beta = 1 + int(log_joint.n_batches) // WINDOW

        def objective(step: int) -> Tensor:
            inverse_temperature = min(1.0, 0.01 + step / schedule.warmup) if schedule.warmup else 1.0
            return estimate_elbo(q, log_joint, draws, inverse_temperature)

        def each_window(step: int) -> None:
            if self.learn_beta and (step // WINDOW) % windows_per_beta == 0:
                _fit_beta(q, log_joint, draws=16)

        run = train("VI", [(q.parameters(), 1.0)], objective, schedule, progress, each_window)
        if self.learn_beta:
            _fit_beta(q, log_joint, draws=256)
        return run

    def _choose_estimator(self, q: Approximation, log_joint: LogJoint) -> tuple[Callable[..., Tensor], int]:
        """Return the estimator of the ELBO, and the number of draws in each step."""
        auxiliary = isinstance(q, AuxiliaryApproximation)
        reparameterised = auxiliary_bound if auxiliary else pathwise
        if self.estimator == "single_sample":
            log_joint.require_gradient('estimator="single_sample"')
            return reparameterised, self.samples or 1
        if self.estimator == "score" or not log_joint.has_gradient:
            if self.samples == 1:
                raise ValueError("The score function's baseline needs samples of at least 2.")
            draws = self.samples or max(16, min(128, log_joint.cheap_points))
            if auxiliary:
                return partial(auxiliary_bound, reparameterised=False), draws
            return score_function, draws
        pairs = max(1, min(self._choose_family(log_joint).max_draws, log_joint.cheap_points) // 2)
        draws = self.samples or 2 * pairs
        if isinstance(q, GaussianApproximation) and log_joint.has_gaussian_prior and not q.whitening.dense:
            return MeanFieldElbo(q, log_joint) if isinstance(q, DiagonalGaussian) else closed_form, draws
        return reparameterised, draws

    def _schedule(self, log_joint: LogJoint) -> Schedule:
        family = self._choose_family(log_joint)
        rate = family.learning_rate
        # A given base is already in the right place, so it is not annealed.
        anneals = log_joint.can_anneal and self.base is None
        min_steps = family.min_steps if anneals else 300
        annealing_steps = family.annealing_steps if anneals else 0
        if self.steps:
            annealing_steps = min(annealing_steps, self.steps // 4)
        min_cooling = 2000 if annealing_steps or log_joint.nonlinear else 1000
        tolerance_per_weight = 0.001
        if log_joint.nonlinear:
            rate *= 3
            min_steps = max(min_steps, 2000)
            # A network's bound creeps up long after its predictions have settled, as idle units return to the prior.
            tolerance_per_weight = 0.02
        return Schedule(
            rate=self.learning_rate or rate,
            steps=self.steps,
            warmup=annealing_steps,
            least=min_steps,
            cooling=cooling_steps(min_cooling, log_joint.n_batches),
            tolerance=0.01 + tolerance_per_weight * len(log_joint.start),
        )


@torch.no_grad()
def _fit_beta(q: Approximation, log_joint: LogJoint, draws: int) -> None:
    """Re-estimate beta, at about the cost of `draws` evaluations of one minibatch."""
    count = max(2, int(draws / log_joint.n_batches))
    log_joint.fit_beta(q.draw(count, paired=True).points)


def _final_elbo(q: Approximation, log_joint: LogJoint) -> float:
    """Estimate the ELBO over all rows, at a bounded cost. The seed is fixed, so that two estimates can be compared."""
    count = min(4000, int(4000 / log_joint.n_batches), 2**26 // len(log_joint.start))
    return log_joint.elbo(q.draw, max(16, count), seed=0)


def _undo_training_unless_better(
    q: Approximation, log_joint: LogJoint, untrained: dict[str, Tensor], trained_elbo: float
) -> float:
    """Put q back to its untrained parameters unless training raised the ELBO, and return the ELBO that q then has.

    On a base that is already exact, training only adds noise.
    """
    trained = copy.deepcopy(q.state_dict())
    q.load_state_dict(untrained)
    untrained_elbo = _final_elbo(q, log_joint)
    if trained_elbo > untrained_elbo:
        q.load_state_dict(trained)
        return trained_elbo
    return untrained_elbo
