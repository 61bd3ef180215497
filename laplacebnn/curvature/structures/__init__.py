"""The structures, which say what is kept of the curvature. Each is one file, and this is the table of their names."""

from typing import Any

from laplacebnn.core.errors import check_choice
from laplacebnn.curvature.structures.auto import Automatic
from laplacebnn.curvature.structures.base import Structure
from laplacebnn.curvature.structures.diag import Diagonal
from laplacebnn.curvature.structures.ekfac import EigenvalueCorrected
from laplacebnn.curvature.structures.full import Full
from laplacebnn.curvature.structures.kron import Kronecker
from laplacebnn.curvature.structures.matrix_free import MatrixFree

STRUCTURES = {
    structure.name: structure
    for structure in (Full(), Kronecker(), Diagonal(), EigenvalueCorrected(), MatrixFree(), Automatic())
}


def as_structure(option: Any) -> Structure:
    """Return the object that `Laplace(structure=option)` stands for."""
    if isinstance(option, Structure):
        return option
    check_choice("structure", option, STRUCTURES, "lb.LowRank(rank) or lb.Nystrom(rank)")
    return STRUCTURES[option]
