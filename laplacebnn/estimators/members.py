"""The evidence networks: which method suits a table of a given size, and fitting them in parallel."""

import numbers
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from joblib import Parallel, delayed, effective_n_jobs

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import ConvergenceWarning, check_count, collect_warnings
from laplacebnn.core.memory import check_memory
from laplacebnn.core.runtime import progress_bar
from laplacebnn.core.saving.serialize import keeping_rows
from laplacebnn.core.settings import torch_threads
from laplacebnn.curvature.structures import as_structure
from laplacebnn.diagnostics.serial import DependenceWarning
from laplacebnn.evidence.loop import Evidence
from laplacebnn.fitting import fit
from laplacebnn.laplace.method import Laplace
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.model.model import Model
from laplacebnn.optimize.adam import Adam
from laplacebnn.optimize.base import Optimizer
from laplacebnn.optimize.gauss_newton import CG
from laplacebnn.optimize.lbfgs import LBFGS

#: The full structure is used while its matrix has at most this side, and takes at most this many products to form.
FULL_SIDE = 1300
FULL_COST = 2e10
#: Beyond this many columns, Kronecker factors give way to a diagonal.
WIDE_COLUMNS = 1500
#: Beyond this many rows, L-BFGS on all the rows gives way to Adam on minibatches.
LONG_ROWS = 50_000
#: Beyond this many products the search is cut short. On a table with hardly any noise it would gain for an hour.
COSTLY = 5e9
#: The vectors as long as the weights that a search holds at its peak, and that each member keeps.
SEARCH_COPIES = 72
KEPT_COPIES = 8
SHORT_SEARCH = Laplace(calibrate=False, optimizer=CG(max_steps=20), tune=Evidence(max_rounds=100))
CUT_SHORT = (
    "The table is large, so the search stopped at its budget while it was still gaining. The fit is usable, and "
    "lb.fit on a lb.Model would take it further."
)


class Member(NamedTuple):
    """A fitted network, with the messages and categories of the warnings that its fit gave."""

    posterior: LaplacePosterior
    warnings: list[tuple[str, type[Warning]]]

    def __reduce__(self) -> tuple[Any, ...]:
        # Only a worker's result is pickled so. It must arrive as it is, and a dual form holds the rows.
        with keeping_rows():
            return _received_member, (self.posterior.__getstate__(), self.warnings)


def _received_member(pickled: dict[str, Any], warnings: list[tuple[str, type[Warning]]]) -> Member:
    posterior = object.__new__(LaplacePosterior)
    posterior.__setstate__(pickled)
    return Member(posterior, warnings)


def count_weights(inputs: int, hidden: Any, outputs: int) -> int:
    """Return the size of the network that `mlp` would build."""
    widths = [inputs, *([hidden] if isinstance(hidden, numbers.Integral) else hidden), outputs]
    for width in widths:
        check_count("Each layer's width", width)
    return sum((int(fan_in) + 1) * int(fan_out) for fan_in, fan_out in pairwise(widths))


def check_size(weights: int, members: int, n_jobs: int | None) -> None:
    """Refuse a committee that memory cannot hold, before any of its networks is built."""
    copies = SEARCH_COPIES * min(members, effective_n_jobs(n_jobs)) + KEPT_COPIES * members
    what = f"Fitting {members:,} network(s) of {weights:,} weights"
    check_memory(8 * copies * weights, CPU, what, "Lower hidden or n_members.")


def choose_method(weights: int, rows: int, columns: int, outputs: int, structure: Any, smooth: bool) -> Laplace:
    """Return the method for a network and a table of these sizes. `structure` may be "auto".

    The committee is calibrated as a whole, so its members are not.
    """
    if structure == "auto":
        targets = rows * outputs
        side = min(weights, targets)
        # In the dual form, a layer's share of the matrix costs its width and not its number of weights.
        cost = side**2 * (targets if weights <= targets else columns + targets)
        if side > FULL_SIDE or cost > FULL_COST:
            structure = "kron" if columns <= WIDE_COLUMNS else "diag"
        elif smooth and cost > COSTLY:
            return SHORT_SEARCH
        else:
            structure = "full"
    optimizer: str | Optimizer = "auto"
    if smooth and not as_structure(structure).is_full:
        optimizer = Adam(batch_size=512) if rows > LONG_ROWS else LBFGS()
    return Laplace(calibrate=False, structure=structure, optimizer=optimizer)


def fit_members(models: list[Model], data: Any, method: Laplace, n_jobs: int | None, progress: bool) -> list[Member]:
    """Fit each model, on up to `n_jobs` workers."""
    jobs = max(1, min(len(models), effective_n_jobs(n_jobs)))
    tasks = (delayed(_fit_member)(model, data, method, progress and jobs == 1) for model in models)
    results = Parallel(jobs, return_as="generator")(tasks)
    return list(progress_bar("Networks", progress, results, total=len(models), unit=" networks"))


def _fit_member(model: Model, data: Any, method: Laplace, progress: bool) -> Member:
    """Fit one model. Its warnings are returned with it, since another process cannot raise them."""
    # One thread is as fast on a small table, and its rounding does not depend on n_jobs or the machine's cores.
    threads = 1 if len(data[0]) * model.dim < 2e6 else torch.get_num_threads()
    with collect_warnings() as caught, torch_threads(threads):
        fitted = fit(model, data, method, progress=progress)
    # An estimator has no update, so it keeps none of the rows. Its calibration takes the likelihood as known.
    info = replace(fitted.info, replay_rows=None, uncertainty=None)
    posterior = LaplacePosterior(fitted.quadratic, fitted.method, info)
    posterior.provenance.seconds = fitted.provenance.seconds
    if method == SHORT_SEARCH:
        caught = [(CUT_SHORT if category is ConvergenceWarning else message, category) for message, category in caught]
    # An estimator takes no positions, and the order of these rows is its own.
    return Member(posterior, [(message, category) for message, category in caught if category is not DependenceWarning])
