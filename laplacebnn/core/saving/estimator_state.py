"""The saved state of a scikit-learn estimator: its parameters and its fitted attributes."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from laplacebnn.core.saving.serialize import PickleOnly, State, Stateful, UserCode

#: What scikit-learn's validation records on every estimator, by name in the state.
_FEATURE_ATTRIBUTES = {"features": "n_features_in_", "feature_names": "feature_names_in_"}


class StatefulEstimator(Stateful):
    """A mixin that saves and pickles an estimator as its state. List it before `BaseEstimator` among the bases.

    A file holds the constructor's parameters and `saved_attributes`. A pickle also holds a `RandomState` and any other
    attribute of the instance, such as the choice made by `set_output`, or whatever a user's subclass adds.

    Only fitted estimators go through `to_state` and `from_state`. An unfitted one has no internal state, so it is
    pickled as its plain attributes.
    """

    #: Maps the name in the state to the name of the fitted attribute.
    saved_attributes: ClassVar[Mapping[str, str]]
    #: Further attributes that a subclass's own `to_state` saves, so that a pickle does not hold them twice.
    separately_saved: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def _library_class(cls) -> type:
        """Return the library's estimator that this class is or derives from. A user's constructor may differ."""
        return next(base for base in cls.__mro__ if base.__module__.startswith("laplacebnn."))

    @classmethod
    def _fitted_attributes(cls) -> dict[str, str]:
        return {**cls.saved_attributes, **_FEATURE_ATTRIBUTES}

    def to_state(self) -> State:
        """Return the parameters as "options", the fitted attributes as "fitted", and an empty list of "members"."""
        parameters = sorted(inspect.signature(self._library_class()).parameters)
        options = {name: getattr(self, name) for name in parameters if hasattr(self, name)}
        attributes = self._fitted_attributes()
        fitted = {name: getattr(self, attribute) for name, attribute in attributes.items() if hasattr(self, attribute)}

        saved = {*options, *attributes.values(), *self.separately_saved}
        others = {name: value for name, value in vars(self).items() if name not in saved}
        if isinstance(options.get("random_state"), np.random.RandomState):
            others["random_state"] = options["random_state"]
            options["random_state"] = None
        return super().to_state() | {
            "options": options,
            "fitted": fitted,
            "members": [],
            "other_attributes": PickleOnly(others),
        }

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        """Rebuild the estimator. Like pickle, this does not call the constructor of a user's subclass."""
        unfitted = cls._library_class()(**state["options"])
        estimator = object.__new__(cls)
        vars(estimator).update(vars(unfitted))
        attributes = cls._fitted_attributes()
        for name, value in state["fitted"].items():
            vars(estimator)[attributes[name]] = value
        vars(estimator).update(state.get("other_attributes", {}))
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        is_fitted = any(attribute in vars(self) for attribute in self.saved_attributes.values())
        return super().__getstate__() if is_fitted else dict(vars(self))
