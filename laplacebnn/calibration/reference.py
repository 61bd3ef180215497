"""The curvature by which a trained network's rows are left out: that of all its trainable layers.

Every layer that was trained has seen the rows, whichever of them a posterior keeps free, and whatever its structure.
"""

import torch
from torch import nn

from laplacebnn.calibration.sample import sample_rows
from laplacebnn.core.errors import TooLargeError, collect_warnings
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.auto import FACTORISATION
from laplacebnn.curvature.structures.block_diagonal import BlockDiagonal
from laplacebnn.curvature.structures.full import Full
from laplacebnn.curvature.structures.kron import Kronecker, KroneckerBlock
from laplacebnn.curvature.types import GGN
from laplacebnn.evidence.stages import tune_at_fixed_weights
from laplacebnn.evidence.updates import log_change
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.networks.network import Network

#: The most operations to spend on a curvature's Jacobians, and on its eigenvectors. Each takes under a second.
JACOBIAN_BUDGET = 4e9
EIGENVECTOR_BUDGET = 1e10
#: The most rows, and the most targets under the full structure. More rows are represented by a sample.
MOST_ROWS = 2048
LEAST_SAMPLE = 512
#: The operations that stand behind each activation, which is how a convolution's cost is guessed.
PER_ACTIVATION = 100


def trainable_size(model: Model) -> int:
    """Return the number of weights that required grad in the user's module."""
    network = model.function
    return sum(value.numel() for name, value in network.module.named_parameters() if name in network.trainable)


def row_operations(problem: Problem) -> int:
    """Return about how many operations one row's Jacobian by all the weights takes."""
    return problem.example_output[0].numel() * (problem.network.module_size + PER_ACTIVATION * problem.row_numel)


def reference_curvature(quadratic: LocalQuadratic, problem: Problem) -> LocalQuadratic | None:
    """Return the expansion in all trainable weights, tuned by the evidence, or None if it would cost too much.

    Numbers take the full structure if they can, since Kronecker factors overstate the leverage. Classes take those.
    `problem` has the user's own rows.
    """
    is_classes = quadratic.model.likelihood.is_classification
    curvature = quadratic.curvature
    is_whole = quadratic.model.dim == trainable_size(quadratic.model) and quadratic.curvature_type.is_ggn
    blocks = curvature.blocks if isinstance(curvature, BlockDiagonal) else ()
    is_kronecker = is_whole and any(isinstance(block, KroneckerBlock) for block in blocks)
    if is_kronecker if is_classes else is_whole and curvature.is_full:
        found: LocalQuadratic | None = quadratic
    else:
        wants_full = not is_classes and float(quadratic.statistics.count.sum()) <= MOST_ROWS
        found = _expand(quadratic, problem, Full()) if wants_full else None
        found = found or (quadratic if is_kronecker else _expand(quadratic, problem, Kronecker()))
    if found is None:
        return None
    tuned = tune_at_fixed_weights(found, (), None, lambda current: current)[0]
    was_tuned = all(change.abs().max() < 1e-3 for change in log_change(found, tuned).values())
    return found if was_tuned else tuned


def _with_all_free(model: Model) -> nn.Module:
    """Return the network with its trainable weights in the units of the fit, which may be standardised ones."""
    network = model.function
    if not network.ends:
        return model.to_module()
    before, after = network.ends
    return nn.Sequential(before, Network.to_module(network, model.weights), after)


def _expand(quadratic: LocalQuadratic, problem: Problem, structure: Full | Kronecker) -> LocalQuadratic | None:
    """Return the expansion from all rows or from a sample that is weighted up, if the budget allows."""
    model = quadratic.model
    network = model.function
    if network.rows_interact or model.has_named_parameters:
        return None
    targets = float(quadratic.statistics.count.sum())
    rows = min(MOST_ROWS, int(JACOBIAN_BUDGET // row_operations(problem)))
    shapes = [value.shape for name, value in network.module.named_parameters() if name in network.trainable]
    eigenvectors = sum(shape[0] ** 3 + shape[1:].numel() ** 3 for shape in shapes if len(shape) > 1)
    if rows < min(LEAST_SAMPLE, targets) or FACTORISATION * eigenvectors > EIGENVECTOR_BUDGET:
        return None
    batches = sample_rows(problem, rows)
    weight = targets / sum(float(y.entry_weights.sum()) for _, y in batches) if batches else torch.inf
    if weight > 1.001 and (structure.is_full or sum(len(y) for _, y in batches) < LEAST_SAMPLE / 2):
        return None
    if weight > 1.001:
        batches = [batch._replace(y=batch.y.with_weight(weight * batch.y.entry_weights)) for batch in batches]
    try:
        with collect_warnings():  # the fit has given them
            whole = Problem(Model(_with_all_free(model), model.likelihood), [tuple(batch) for batch in batches])
            return CurvatureOperator(whole, GGN(), structure).expand(whole.model)
    except (TooLargeError, ValueError, RuntimeError):  # layers that the posterior fixes need have no derivatives
        return None
