"""MacKay's evidence framework (PRML section 5.7.2): its options, its history and its loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from torch import Tensor

from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.core.saving.serialize import SAVED_IF_SET, loadable_option
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.likelihoods.base import TUNABLE_NAMES
from laplacebnn.networks.subsets import as_patterns


@loadable_option
@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Choose alpha, beta and any other parameters of the likelihood from the training data by the evidence.

    Each round lowers the error in the weights, and then sets alpha = gamma / w'w and beta = (N - gamma) / sum (y - t)^2
    (PRML 5.178 and 5.180). gamma is the number of well-determined weights, and N the number of targets.

    Parameters
    ----------
    keep : {"best", "last"}
        Re-estimation does not climb the evidence: past a peak the network overfits. "best" takes the round
        with the highest evidence, finds the mode there, and raises alpha while that helps. "last" iterates
        to the textbook fixed point.
    fixed : str or tuple of str
        Hyperparameters to hold at their given values: "alpha", "beta", or one of a likelihood's `tuned_parameters`,
        such as "dispersion".
    warmup : int
        Rounds of weight updates before the first re-estimation.
    max_rounds : int
        The most rounds after the warm-up.
    learn : str or tuple of str, optional
        `fnmatch` patterns of the network's parameters that are hyperparameters, such as input scales. They are not
        inferred as weights, but climb the evidence's gradient. A prior that `Prior(parameters=)` gives one is
        its hyperprior. By default there are none, except in a `wide` network.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = (2 * x).sin() + 0.1 * (40 * x).cos()
    >>> model = lb.Model(lb.mlp(1, (), 1, seed=0), lb.Gaussian(25.0))
    >>> post = lb.fit(model, (x, y), lb.Laplace(tune=lb.Evidence(fixed="beta")))
    >>> post.beta, round(float(post.gamma), 1)
    (25.0, 2.0)
    """

    keep: str = "best"
    fixed: tuple[str, ...] = ()
    warmup: int = 0
    max_rounds: int = 300
    learn: tuple[str, ...] | None = field(default=None, metadata=SAVED_IF_SET)

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"Evidence({', '.join(options)})"

    def __post_init__(self) -> None:
        object.__setattr__(self, "fixed", (self.fixed,) if isinstance(self.fixed, str) else tuple(self.fixed))
        if self.learn is not None:
            object.__setattr__(self, "learn", as_patterns(self.learn))
        check_choice("keep", self.keep, ("best", "last"))
        for name in self.fixed:
            check_choice("fixed", name, ("alpha", "beta", *TUNABLE_NAMES))
        check_count("warmup", self.warmup, minimum=0)
        check_count("max_rounds", self.max_rounds)


class Round(NamedTuple):
    """One entry of a Laplace posterior's history.

    `stage` is round, retry, climb, prune, learn, mode, tune or update.
    """

    stage: str
    alpha: Tensor
    beta: float | Tensor | None
    gamma: Tensor
    error: float
    log_evidence: float

    @classmethod
    def of(cls, stage: str, quadratic: LocalQuadratic) -> "Round":
        model = quadratic.model
        return cls(stage, model.alpha, model.beta, quadratic.all_gammas, quadratic.error, quadratic.log_evidence)


#: A move from one set of weights and hyperparameters to the next.
Step: TypeAlias = Callable[[LocalQuadratic], LocalQuadratic]


def evidence_loop(
    quadratic: LocalQuadratic,
    *,
    optimize: Step,
    update: Step,
    record: Callable[[LocalQuadratic], None],
    stop: Callable[[LocalQuadratic], bool],
    max_rounds: int,
) -> tuple[LocalQuadratic, bool]:
    """Alternate between the weights and the hyperparameters. Return the last expansion, and whether `stop` ended it.

    Parameters
    ----------
    quadratic : LocalQuadratic
        The start.
    optimize : callable
        Moves the weights towards w_MAP, and expands the error there.
    update : callable
        Re-estimates alpha and beta at those weights. `MacKayUpdate` is the book's rule.
    record, stop : callable
        Each is given the expansion of every round. The loop ends once `stop` returns true.
    max_rounds : int
    """
    for _ in range(max_rounds):
        quadratic = optimize(quadratic)  # lower E (5.176), and form A (5.166)
        record(quadratic)  # gamma (5.179) and the log evidence (5.175)
        if stop(quadratic):
            return quadratic, True
        quadratic = update(quadratic)  # alpha (5.178) and beta (5.180)
    return quadratic, False
