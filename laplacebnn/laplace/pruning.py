"""Inputs that ARD left switched on, although the fit hardly needs them.

One hidden unit can latch on to chance structure in a noise input, and re-estimation then keeps that input's alpha
near the others'. Only a trial without the input shows that the evidence is no worse.
"""

import torch

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.model.model import Model

SWITCHED_OFF = 1e12
#: The Occam factor, in nats, for an alpha that had to be found among many orders of magnitude (MacKay 1992).
ALPHA_COST = 3.0
#: An input whose removal would raise E by more than this is not worth a trial.
NEEDED = 15.0


def doubtful_inputs(state: LocalQuadratic) -> list[int]:
    """Their groups, by how little E would rise without them, with the other weights free to adapt."""
    model, costs = state.model, {}
    offset = model.offset(model.weights).double()
    for group in (state.gamma[: model.grouping.inputs] > 0.5).nonzero()[:, 0].tolist():
        index = (model.grouping.index == group).nonzero()[:, 0]
        covariance = state.factor.solve(torch.nn.functional.one_hot(index, len(offset)).double())[:, index]
        costs[group] = float(offset[index] @ torch.linalg.solve(covariance, offset[index])) / 2
    return sorted((group for group in costs if costs[group] < NEEDED), key=costs.__getitem__)


def without_inputs(model: Model, groups: list[int]) -> Model:
    alpha, weights = model.alpha, model.weights
    alpha[groups] = SWITCHED_OFF
    dropped = torch.isin(model.grouping.index, model.grouping.index.new_tensor(groups))
    return model.replace(alpha=alpha, weights=weights - model.offset(weights) * dropped)
