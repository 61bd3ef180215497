"""The scikit-learn estimators and the topic model as plain values."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from laplacebnn.estimators.preprocessing import Standardizer
from laplacebnn.estimators.supervised import BayesianMLPClassifier, BayesianMLPRegressor

_COMMITTEE = {"calibration": "calibration_", "columns": "_columns", "inputs": "_inputs"}
#: For each kind, the names in the file of its fitted attributes.
ATTRIBUTES = {
    "BayesianMLPRegressor": {**_COMMITTEE, "targets": "_targets", "flat": "_flat"},
    "BayesianMLPClassifier": {**_COMMITTEE, "classes": "classes_", "label_type": "_label_type"},
    "LDA": {
        "components": "components_",
        "doc_topic_prior": "doc_topic_prior_",
        "topic_word_prior": "topic_word_prior_",
        "history": "history_",
        "sweeps": "n_iter_",
        "minibatches": "n_batch_iter_",
        "converged": "converged_",
        "topics": "_topics",
        "collapsed": "_collapsed",
        "seen": "_seen",
        "weight": "_weight",
    },
}
_SHARED = {"features": "n_features_in_", "feature_names": "feature_names_in_"}


def describe_estimator(estimator: Any, describe: Callable[[Any], Any]) -> dict[str, Any]:
    check_is_fitted(estimator)
    options, names = estimator.get_params(deep=False), ATTRIBUTES[type(estimator).__name__] | _SHARED
    if isinstance(options["random_state"], np.random.RandomState):
        options["random_state"] = None
    fitted = {name: getattr(estimator, attribute) for name, attribute in names.items() if hasattr(estimator, attribute)}
    return {"options": options, "fitted": fitted, "members": [*map(describe, getattr(estimator, "posteriors_", ()))]}


def restored_estimator(kind: str, saved: dict[str, Any], restored: Callable[[Any], Any]) -> Any:
    estimator: Any
    if kind == "LDA":
        from laplacebnn.variational.topics.lda import LDA  # which alone needs numba

        estimator = LDA(**saved["options"])
    else:
        estimator = (BayesianMLPRegressor if kind == "BayesianMLPRegressor" else BayesianMLPClassifier)(
            **saved["options"]
        )
        estimator.posteriors_ = [*map(restored, saved["members"])]
    for name, value in saved["fitted"].items():
        setattr(
            estimator,
            (ATTRIBUTES[kind] | _SHARED)[name],
            Standardizer(*value) if name in ("inputs", "targets") else value,
        )
    return estimator
