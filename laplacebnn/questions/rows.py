"""`leave_one_out` and `influence`."""

import heapq
from typing import Any

from laplacebnn.core.posterior import Posterior
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.table import Table
from laplacebnn.data.distributed import synchronized
from laplacebnn.data.sampling import as_loader
from laplacebnn.model.model import Model
from laplacebnn.prediction.left_out import LeftOut
from laplacebnn.prediction.predictive import Predictive

#: A longer table of influence shows only so many rows.
SHOWN_ROWS = 10


class Influence(Table):
    """A row for each training row, by its position. A long one prints only the most influential."""

    def __init__(self, left_out: LeftOut) -> None:
        rows = [dict(zip(("leverage", "residual", "cook"), row)) for row in left_out.influence.tolist()]
        note = f"The {SHOWN_ROWS} of {len(rows):,} rows with the largest cook. to_frame() has all."
        super().__init__("row", dict(enumerate(rows)), note * (len(rows) > SHOWN_ROWS))  # type: ignore[arg-type]

    def _shown(self) -> list[Any]:
        return heapq.nlargest(SHOWN_ROWS, self, key=lambda row: self[row]["cook"]) if self._note else list(self)


@differentiable()
def left_out(posterior: Any, data: Any) -> LeftOut:
    if not (isinstance(posterior, Posterior) and isinstance(posterior.model, Model)):
        raise TypeError(
            f"Rows are left out of the Laplace posterior of a Model, and this is a {type(posterior).__name__}. "
            "For an estimator, use scikit-learn's cross_val_predict."
        )
    with synchronized(data, 0, posterior.model.device, "leave_one_out"):
        return posterior.left_out(as_loader(data, ordered=True))


def leave_one_out(posterior: Any, data: Any) -> Predictive:
    """Return the prediction of each training row as if the fit had not seen it, without any refit.

    Each row is taken out of A, and the weights take one Newton step, with alpha, beta and the other hyperparameters
    held. That is exact for a linear model with Gaussian noise. After a fit with groups, whole groups are left out.

    Parameters
    ----------
    posterior : the result of a Laplace fit, or a `mix` of such
    data : as in `fit`
        All the rows that it was fitted on, in any order. Other rows are refused.

    Returns
    -------
    Predictive
        In the order of `data`. Its `log_prob(y)` is lowest for the rows that the others explain least.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(40, 2))
    >>> y = 2 * x[:, 0] + 0.1 * np.sin(50 * x[:, 1])
    >>> post = lb.fit(lb.Model(lb.mlp(2, (), 1, seed=0)), (x, y))
    >>> lb.leave_one_out(post, (x, y)).log_prob(y).shape
    torch.Size([40])
    """
    return left_out(posterior, data).predictive


def influence(posterior: Any, data: Any) -> Table:
    """Return how much each training row has moved the fit.

    Parameters
    ----------
    posterior, data
        As in `leave_one_out`.

    Returns
    -------
    Table
        By each row's position in `data`, from 0:

        - `leverage`: how far its prediction follows its own target. These add up to gamma.
        - `residual`: its error had it been left out, in standard deviations. Several outputs or classes give a length.
        - `cook`: Cook's distance d'A d / gamma, where d is how the weights would move without it.

        With groups, `leverage` and `cook` are those of the row's whole group.

    Examples
    --------
    >>> x = np.linspace(0, 1, 20)
    >>> y = 2 * x + 0.1 * np.sin(50 * x) + (x == 1)
    >>> post = lb.fit(lb.curve(lambda x, slope: slope * x, {"slope": 1.0}), (x, y))
    >>> int(lb.influence(post, (x, y)).to_frame()["cook"].idxmax())
    19
    """
    return Influence(left_out(posterior, data))
