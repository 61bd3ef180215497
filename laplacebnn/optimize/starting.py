"""Where VI, SVGD and HMC start, and in which coordinates they move."""

from laplacebnn.model.log_joint import LogJoint
from laplacebnn.optimize.density_whitening import whiten_density
from laplacebnn.optimize.model_whitening import whiten_model
from laplacebnn.optimize.whitening import Whitening


def find_whitening(log_joint: LogJoint, dense: bool) -> Whitening:
    """Return a rough Gaussian fit to the posterior. `dense` undoes correlations too, where that is affordable."""
    if log_joint.problem is None:
        return whiten_density(log_joint, dense, log_joint.start)
    return whiten_model(log_joint, log_joint.problem, dense)
