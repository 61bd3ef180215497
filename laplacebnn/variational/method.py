"""Variational inference, as a method for `fit`."""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import check_choice
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import Method
from laplacebnn.likelihoods.gaussian import NoiseLikelihood
from laplacebnn.model.density import Density
from laplacebnn.model.log_joint import LogJoint, NetworkLogJoint, make_log_joint
from laplacebnn.optimize.whitening import find_whitening
from laplacebnn.variational.auxiliary import AuxiliaryApproximation, auxiliary_bound
from laplacebnn.variational.family import Approximation, Family
from laplacebnn.variational.flows import FlowFamily, Planar, Radial
from laplacebnn.variational.gaussian import FullRank, GaussianApproximation, MeanField
from laplacebnn.variational.hierarchical import GaussianProcess, Hierarchical
from laplacebnn.variational.objectives import closed_form, pathwise, score_function
from laplacebnn.variational.posterior import VariationalPosterior
from laplacebnn.variational.refining import flow_on
from laplacebnn.variational.training import WINDOW, Schedule, check_options, train

FAMILIES: dict[str, Any] = {
    family.name: family for family in (MeanField, FullRank, Planar, Radial, Hierarchical, GaussianProcess)
}
# The parameters, their gradient, Adam's two moments, and the forward pass's copies.
WORKING_COPIES = 8


@dataclass(frozen=True)
class VI(Method):
    """The member of a family that maximises the ELBO, by Adam on minibatches.

    Parameters
    ----------
    family : "mean_field", "full_rank", "planar", "radial", "hierarchical", "gp", or an object such as `Planar(32)`
    base : optional
        For a flow: a fitted posterior, or anything with `sample` and `log_prob`, which it then refines.
    learn_beta : bool
        Choose the noise precision by the ELBO too.
    estimator : {"auto", "single_sample", "score"}
        "auto" reparameterises, with a closed-form KL where there is one, and takes the score function where there
        is no gradient. "single_sample" is ln p - ln q at one draw.
    samples, batch_size, steps, learning_rate : optional
        The draws and the rows of one step, the length of the run, and the step size in units of the posterior's
        width. By default they follow from the problem, and the run stops once it has converged.
    """

    family: Any = "mean_field"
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
            check_choice("family", self.family, FAMILIES, "or an object such as lb.variational.Planar(32)")
            object.__setattr__(self, "family", FAMILIES[self.family]())
        check_choice("estimator", self.estimator, ("auto", "single_sample", "score"))
        check_options(self.learning_rate, samples=self.samples, batch_size=self.batch_size, steps=self.steps)
        if self.base is not None and not isinstance(self.family, FlowFamily):
            raise ValueError('Only a flow has a base. Use VI("planar", base=...) or VI("radial", base=...).')
        if self.base is not None and not (hasattr(self.base, "sample") and hasattr(self.base, "log_prob")):
            raise TypeError(
                f"base needs sample and log_prob, as a Laplace posterior has. It is a {type(self.base).__name__}."
            )

    def _check(self, model: Any) -> None:
        if isinstance(model, Density):
            size, itemsize, device = model.space.size, 8, model.device
            if model.space.ranges and not self.family.discrete:
                raise ValueError(f'The {self.family.name} family is continuous. Use "mean_field" or "hierarchical".')
        else:
            size, itemsize, device = model.function.size, model.function.dtype.itemsize, model.function.device
        if self.learn_beta and not isinstance(getattr(model, "likelihood", None), NoiseLikelihood):
            raise ValueError("learn_beta needs a likelihood that has a beta: Gaussian or StudentT.")
        what = f"The {self.family.name} family on {size:,} weights"
        remedy = 'Use VI("mean_field"), or restrict the model.'
        check_memory(WORKING_COPIES * itemsize * self.family.floats(size), device, what, remedy)

    def _start(self, target: LogJoint) -> Approximation:
        if self.base is not None:
            return flow_on(self.base, self.family, target)
        frame = find_whitening(target, self.family.dense)
        for _ in range(4 if self.learn_beta else 0):
            assert isinstance(target, NetworkLogJoint)
            before = target.model.betas
            target.fit_beta(frame(frame.noise(4, paired=True)))
            if (target.model.betas / before).log().abs().max() < 0.7:
                break
            frame = find_whitening(target, self.family.dense)
        ranges = target.model.space.ranges if isinstance(target.model, Density) else []
        q = self.family.build(frame, ranges)
        if ranges:
            q.start_at(target.start[len(frame.centre) :])
        return q

    def _estimator(self, q: Approximation, target: LogJoint) -> tuple[Callable[..., Tensor], int]:
        """The objective, and its draws."""
        auxiliary = isinstance(q, AuxiliaryApproximation)
        if self.estimator == "single_sample":
            target.require_gradient('estimator="single_sample"')
            return auxiliary_bound if auxiliary else pathwise, self.samples or 1
        if self.estimator == "score" or not target.smooth:
            if self.samples == 1:
                raise ValueError("The score function's baseline needs samples of at least 2.")
            draws = self.samples or max(16, min(128, target.cheap_points))
            return partial(auxiliary_bound, path=False) if auxiliary else score_function, draws
        draws = self.samples or max(2, min(self.family.draws, target.cheap_points) // 2 * 2)
        exact = isinstance(q, GaussianApproximation) and isinstance(target, NetworkLogJoint) and not q.frame.dense
        return auxiliary_bound if auxiliary else closed_form if exact else pathwise, draws

    def _schedule(self, target: LogJoint) -> Schedule:
        # Tempering a network's likelihood would undo its fit, and a given base is already in the right place.
        annealed = isinstance(target.model, Density) and self.base is None
        warmup = min(self.family.annealing, self.steps // 4 if self.steps else self.family.annealing) if annealed else 0
        return Schedule(
            rate=self.learning_rate or self.family.rate * (3 if target.hidden else 1),
            steps=self.steps,
            warmup=warmup,
            least=max(self.family.least if annealed else 300, 2000 * target.hidden),
            cooling=max(2000 if target.hidden or warmup else 1000, min(10_000, int(10 * target.batches))),
            # A network's bound creeps up long after its predictions have settled, as idle units return to the prior.
            tolerance=0.01 + (0.02 if target.hidden else 0.001) * len(target.start),
        )

    def run(self, model: Any, data: Any, progress: bool) -> VariationalPosterior:
        self._check(model)
        target = make_log_joint(model, data, self.batch_size)
        q = self._start(target)
        (estimate, draws), schedule = self._estimator(q, target), self._schedule(target)
        unrefined = copy.deepcopy(q.state_dict()) if self.base is not None else None

        def objective(step: int) -> Tensor:
            return estimate(q, target, draws, min(1.0, 0.01 + step / schedule.warmup) if schedule.warmup else 1.0)

        def fit_beta(count: int) -> None:
            if self.learn_beta and isinstance(target, NetworkLogJoint):
                with torch.no_grad():
                    target.fit_beta(q.draw(max(2, int(count / target.batches)), paired=True).points)

        def each_window(step: int) -> None:
            if step // WINDOW % (1 + int(target.batches) // WINDOW) == 0:
                fit_beta(16)

        def elbo() -> float:
            count = min(4000, int(4000 / target.batches), 2**26 // len(target.start))
            return target.elbo(q.draw, max(16, count), seed=0)

        run = train("VI", [(q.parameters(), 1.0)], objective, schedule, progress, each_window)
        fit_beta(256)
        final = elbo()
        if unrefined is not None:
            # On a base that is already exact, training only adds noise.
            refined = copy.deepcopy(q.state_dict())
            q.load_state_dict(unrefined)
            final, state = max((elbo(), unrefined), (final, refined), key=lambda pair: pair[0])
            q.load_state_dict(state)
        posterior = VariationalPosterior(target.model, self.family, q, q.centre(), run, final)
        posterior._problem = target.problem
        return posterior
