"""One interface to everything that can be plotted: a posterior of any method, or a fitted estimator."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from laplacebnn.core.errors import ignore_warning
from laplacebnn.data.inputs import column_names
from laplacebnn.model.model import Model
from laplacebnn.plots.arguments import as_matrix
from laplacebnn.prediction.predictive import Predictive


class FittedView:
    """Lets the plots treat a posterior and a fitted estimator alike.

    Attributes
    ----------
    fitted
        The posterior or estimator itself.
    is_estimator, is_classifier : bool
    posteriors : list
        The posteriors of an estimator's networks, which may be none, or the one posterior.
    likelihood : Likelihood
        The one that the networks were fitted with.
    columns : tuple of str
        The names of the inputs. It is empty if they have none.
    """

    def __init__(self, fitted: Any) -> None:
        self.fitted = fitted
        self.is_estimator = hasattr(fitted, "posteriors_")
        if not self.is_estimator and not isinstance(getattr(fitted, "model", None), Model):
            kind = type(fitted).__name__
            if hasattr(fitted, "predictive") and hasattr(fitted, "fit"):
                raise ValueError(f"This {kind} is not fitted yet. Call its fit first.")
            raise TypeError(f"Pass the posterior that lb.fit gave for a Model, or a fitted estimator, not a {kind}.")
        self.posteriors = list(fitted.posteriors_) if self.is_estimator else [fitted]
        self.likelihood = fitted.member_likelihood if self.is_estimator else fitted.model.likelihood
        self.is_classifier = self.likelihood.is_classification
        columns = getattr(fitted, "feature_names_in_", ()) if self.is_estimator else fitted.model.columns
        self.columns = () if columns is None else tuple(map(str, columns))

    def predictive(self, x: Any, names: Sequence[str] | None = None, **links: Any) -> Predictive:
        """Return the predictive at `x`, after matching its columns to the fit's by name if both have names.

        `names` are the names of the columns of `x`, if it is not a data frame. `links` are a group and a position.
        """
        links = {name: value for name, value in links.items() if value is not None}
        if self.is_estimator and links:
            raise ValueError(f"An estimator does not predict by {next(iter(links))}. Leave it out, or use lb.fit.")
        if self.is_estimator and names is None and column_names(x) and self.columns:
            return self.fitted.predictive(x)
        names = names or column_names(x)
        if names and self.columns and tuple(names) != self.columns:
            x = as_matrix(x, "x")
            if sorted(names) != sorted(self.columns):
                raise ValueError(f"x has the columns {list(names)}, but the fit had {list(self.columns)}. Pass those.")
            x = x[:, [names.index(name) for name in self.columns]]
        elif self.is_estimator and getattr(x, "dtype", None) != np.dtype(object):  # as dates are
            x = as_matrix(x, "x")
        # The names were matched above.
        with ignore_warning("X does not have valid feature names"):
            return self.fitted.predictive(x, **links)
