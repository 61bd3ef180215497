"""A Laplace posterior as plain values. Its curvature is saved unfactorised, so that it can be tuned and updated."""

from typing import Any

from laplacebnn.curvature.jacobians.blocks import Block, DenseBlock, Jacobian, LayerBlock
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.base import Curvature
from laplacebnn.curvature.structures.block_diagonal import Blockwise, Diagonal, Kronecker
from laplacebnn.curvature.structures.dual import Dual
from laplacebnn.curvature.structures.full import Full
from laplacebnn.curvature.structures.low_rank import Truncated
from laplacebnn.data.batch import Batch
from laplacebnn.laplace.posterior import LaplacePosterior, Report
from laplacebnn.laplace.updates import Round
from laplacebnn.likelihoods.base import LossStatistics
from laplacebnn.model.model import Model

_REPORT = ("search", "found_mode", "settled", "gradient_norm", "calibration")


def _describe_curvature(curvature: Curvature) -> dict[str, Any]:
    if isinstance(curvature, Full):
        return {"form": "full", "matrices": curvature.matrices, "indefinite": curvature.indefinite}
    if isinstance(curvature, Blockwise):
        blocks = [[p.outputs, p.inputs, p.count] if isinstance(p, Kronecker) else [p.squares] for p in curvature.pieces]
        return {"form": "blocks", "blocks": blocks, "description": curvature.description}
    assert isinstance(curvature, Dual)
    rows = curvature.rows
    blocks = [[block.a, block.g] if isinstance(block, LayerBlock) else [block.dense()] for block in rows.blocks]
    return {"form": "dual" if curvature.complete else "low_rank", "blocks": blocks, "shape": (rows.rows, rows.count)}


def _restored_curvature(saved: dict[str, Any], jacobians: JacobianProvider) -> Curvature:
    if saved["form"] == "full":
        return Full(jacobians, saved["matrices"], jacobians.order, saved["indefinite"])
    pairs = list(zip(jacobians.indices, saved["blocks"], strict=True))
    if saved["form"] == "blocks":
        pieces = [Kronecker(indices, *parts) if parts[1:] else Diagonal(indices, *parts) for indices, parts in pairs]
        return Blockwise(jacobians, pieces, saved["description"])
    blocks: list[Block] = [(LayerBlock if parts[1:] else DenseBlock)(indices, *parts) for indices, parts in pairs]
    return (Dual if saved["form"] == "dual" else Truncated)(jacobians, Jacobian(blocks, *saved["shape"]))


def describe_laplace(posterior: LaplacePosterior) -> dict[str, Any]:
    state, report = posterior._state, posterior._report
    return {
        "method": posterior._method,
        "fast_layers": [layer.name for layer in state.curvature.jacobians.layers],
        "curvature": _describe_curvature(state.curvature),
        "misfit": [state.misfit.total, state.misfit.count, state.misfit.squares],
        "spectral": state.spectral,
        "report": {name: getattr(report, name) for name in _REPORT},
        "history": [list(entry) for entry in posterior.history],
        "recalled": report.recalled and list(report.recalled),
    }


def restored_laplace(saved: dict[str, Any], model: Model) -> LaplacePosterior:
    method, jacobians = saved["method"], JacobianProvider(model.function, saved["fast_layers"])
    if len(jacobians.layers) != len(saved["fast_layers"]):
        raise ValueError("net= is not the network that was saved: its layers are of other types.")
    curvature = _restored_curvature(saved["curvature"], jacobians)
    state = LocalQuadratic(model, LossStatistics(*saved["misfit"]), curvature, method._source, saved["spectral"])
    history, recalled = tuple(Round(*entry) for entry in saved["history"]), saved["recalled"]
    return LaplacePosterior(
        state, method, Report(**saved["report"], history=history, recalled=recalled and Batch(*recalled))
    )
