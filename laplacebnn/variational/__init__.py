"""Variational inference: the families for `VI`, and the models that have their own `fit`."""

from typing import Any

from laplacebnn.variational.flows import Planar, Radial
from laplacebnn.variational.gaussian import FullRank, MeanField
from laplacebnn.variational.hierarchical import GaussianProcess, Hierarchical
from laplacebnn.variational.likelihood_free import LikelihoodFree
from laplacebnn.variational.vae import VAE

__all__ = ["VAE", "FullRank", "GaussianProcess", "Hierarchical", "LikelihoodFree", "MeanField", "Planar", "Radial"]


def __getattr__(name: str) -> Any:
    """Import `LDA` on first use, since it needs scikit-learn and numba, which are slow to load."""
    if name != "LDA":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from laplacebnn.variational.topics.lda import LDA

    return LDA
