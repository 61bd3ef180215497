"""How the named parameters' variances depend on the alphas that the evidence chose, for their degrees of freedom.

Beside the effects of four groups, a mean is known only as well as their alpha is, however many rows each group has.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn import functional

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.evidence.updates import FADING_GAMMA, chosen
from laplacebnn.priors.product import ProductPrior

#: With this many degrees of freedom a Student-t is a Gaussian.
MOST_DOF = 1e7


def satterthwaite(variances: ndarray, slopes: ndarray) -> ndarray:
    """Return the degrees of freedom of variances that change by `slopes` [d, ...] over d standard deviations."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(2 / ((slopes / variances) ** 2).sum(0), nan=MOST_DOF).clip(1, MOST_DOF)


def find_variance_slopes(quadratic: LocalQuadratic, fixed: tuple[str, ...]) -> Tensor | None:
    """Return the change [d, K, K] of the named entries' covariance over a standard deviation of ln alpha and ln beta.

    Their covariance is the inverse of the evidence's Fisher information. The result is None unless an alpha was chosen.
    """
    model = quadratic.model
    prior = model.weight_prior
    names = chosen(model, fixed)
    is_active = quadratic.gamma > FADING_GAMMA
    if not isinstance(prior, ProductPrior) or "alpha" not in names or not is_active.any():
        return None
    covariance = quadratic.precision.solve(torch.ones_like(model.prior_precision).diag())
    members = functional.one_hot(prior.grouping.index[prior.others], len(model.alpha)).T[is_active].double()
    roots = model.prior_precision[prior.others].sqrt()
    # The identity less the share of the prior's covariance that the data leave.
    determined = torch.ones_like(roots).diag() - roots[:, None] * covariance[prior.others][:, prior.others] * roots
    information = members @ determined.square() @ members.T / 2
    named = covariance[prior.indices]
    pulls = named[:, prior.others] * roots
    slopes = torch.stack([-(pulls * own) @ pulls.T for own in members])
    if "beta" in names and len(model.betas) == 1 and quadratic.statistics.hold_at_any_beta:
        cross = quadratic.gamma[is_active] / 2 - information.sum(1)
        own = (quadratic.statistics.count - quadratic.all_gammas.sum()) / 2 - cross.sum()
        information = torch.cat([torch.cat([information, cross[:, None]], 1), torch.cat([cross, own])[None]])
        slopes = torch.cat([slopes, -(quadratic.curvature.matvec(named, quadratic.curvature_scale) @ named.T)[None]])
    units = information.diagonal().clamp(min=1e-12).rsqrt()
    values, vectors = torch.linalg.eigh(units[:, None] * information * units)
    return torch.tensordot((units[:, None] * vectors * values.clamp(min=1e-6).rsqrt()).T, slopes, 1)
