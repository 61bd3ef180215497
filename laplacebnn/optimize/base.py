"""What the evidence loop asks of an optimiser."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.model.model import Model
from laplacebnn.optimize.objective import Objective

#: w_MAP is found once a Gauss-Newton step would lower E by less than this many nats: g'A^-1 g / 2.
TOLERANCE = 0.01

#: Called whenever a search has made progress, to move the progress bar.
Callback: TypeAlias = Callable[[], object]


class OptimizeResult(NamedTuple):
    """The expansion where a search ended. `remaining` is an estimate of how much further E could fall, in nats."""

    quadratic: LocalQuadratic
    converged: bool
    gradient_norm: float
    remaining: float


class OptimizerState(ABC):
    """A search in progress, with what it carries from one step to the next, such as a damping or Adam's moments."""

    def begin(self, objective: Objective, model: Model) -> LocalQuadratic:
        """Return the first expansion. By default it is at the model's weights, and a quick search may go further."""
        return objective.expand_ggn(model)

    @abstractmethod
    def step(self, quadratic: LocalQuadratic) -> Tensor:
        """Return better weights [P], after the little work that is due between two re-estimations.

        `quadratic` is the expansion at the present weights. Its model has the alpha and beta to use.
        """

    @abstractmethod
    def minimize(self, quadratic: LocalQuadratic, tolerance: float = TOLERANCE) -> OptimizeResult:
        """Find w_MAP, the minimum of E = -ln p(y | w) - ln p(w).

        Parameters
        ----------
        quadratic : LocalQuadratic
            The expansion at the starting weights. Its model has the alpha and beta to use.
        tolerance : float
            The search may stop once g'A^-1 g / 2 is below this many nats, where g [P] is the gradient of E.
        """


class Optimizer(ABC):
    """The options of a search for w_MAP."""

    description: str
    max_steps: int
    #: What the user can do about a search that did not converge.
    advice = "Raise the optimizer's max_steps, standardise the data, or try another optimizer."

    @abstractmethod
    def start(self, objective: Objective, callback: Callback) -> OptimizerState:
        """Begin a new search on `objective`, which gives E and its derivatives. It calls `callback` as it goes."""

    def better_start(self, objective: Objective, mode: OptimizeResult) -> Tensor | None:
        """Return weights [P] from which a new fit would find a clearly better mode, if it knows of any."""
        return None
