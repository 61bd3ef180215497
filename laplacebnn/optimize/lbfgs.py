"""L-BFGS as the optimiser between two re-estimations."""

from dataclasses import dataclass

from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.optimize.base import TOLERANCE, Callback, Optimizer, OptimizerState
from laplacebnn.optimize.gauss_newton import GaussNewtonState
from laplacebnn.optimize.objective import Objective


@loadable_option
@dataclass(frozen=True, kw_only=True)
class LBFGS(Optimizer):
    """L-BFGS, preconditioned by the latest factorisation of A.

    Parameters
    ----------
    steps : int
        Its steps between two re-estimations.
    max_steps : int
        The most Gauss-Newton steps that the search for the mode takes once alpha and beta are settled.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = (2 * x).sin() + 0.1 * (40 * x).cos()
    >>> model = lb.Model(lb.mlp(1, 3, 1, seed=0))
    >>> lb.fit(model, (x, y), lb.Laplace(optimizer=lb.LBFGS(steps=10), tune=None)).converged
    True
    """

    steps: int = 20
    max_steps: int = 300
    description = "L-BFGS (lbfgs)"

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("max_steps", self.max_steps)

    def start(self, objective: Objective, callback: Callback) -> OptimizerState:
        return LBFGSState(objective, callback, self)


class LBFGSState(GaussNewtonState):
    def __init__(self, objective: Objective, callback: Callback, options: LBFGS) -> None:
        super().__init__(objective, callback, options.max_steps)
        self.steps = options.steps

    def step(self, quadratic: LocalQuadratic) -> Tensor:
        quadratic = self.objective.as_ggn(quadratic)
        _, preconditioner = self._damped_precision(quadratic)
        return self._lbfgs(quadratic, quadratic.model.weights.double(), preconditioner, self.steps, TOLERANCE).point
