"""What the two estimators share: a few networks, each fitted by the evidence, and calibrated together."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import check_count, warn
from laplacebnn.core.estimator_state import StatefulEstimator
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.serialize import State, UserCode, restore
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures import as_structure
from laplacebnn.data.inputs import column_names
from laplacebnn.estimators.members import Member, choose_method, fit_members, permutation_effects
from laplacebnn.estimators.preprocessing import Standardizer, as_numbers, read_inputs
from laplacebnn.laplace.calibration import calibrate_by_leave_one_out
from laplacebnn.laplace.method import Laplace
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.laplace.residuals import NoSignalWarning
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.mixture import OutputMixture
from laplacebnn.model.mlp import mlp
from laplacebnn.model.model import Model
from laplacebnn.model.prior import Prior
from laplacebnn.prediction.linearised import linearised_predictive
from laplacebnn.prediction.predictive import Predictive

#: The members take these prior groups in turn.
GROUPS = ("ard", "all", "tensor")
#: A member whose log evidence trails the ARD member's by this many nats for each target is fitted again with ARD.
TRAILING = 0.25
ROWS_PER_COLUMN = 5


def is_long(x: Tensor) -> bool:
    """Return whether a table has enough rows for each column that a network cannot gain much by fitting chance."""
    return len(x) >= ROWS_PER_COLUMN * x.shape[1]


class Committee(StatefulEstimator, BaseEstimator):
    """The base class of the regressor and the classifier, which document its parameters."""

    saved_attributes: ClassVar[Mapping[str, str]] = {
        "calibration": "calibration_",
        "columns": "_columns",
        "inputs": "_inputs",
        "targets": "_targets",
        "flat": "_flat",
        "classes": "classes_",
        "label_type": "_label_type",
    }
    separately_saved = ("posteriors_",)

    def __init__(
        self,
        hidden: Any = (50,),
        *,
        activation: str = "tanh",
        n_members: int | None = None,
        structure: Any = "auto",
        calibrate: bool = True,
        n_jobs: int | None = None,
        verbose: bool = True,
        random_state: Any = None,
    ) -> None:
        self.hidden = hidden
        self.activation = activation
        self.n_members = n_members
        self.structure = structure
        self.calibrate = calibrate
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    # Fitting

    def _read_training_inputs(self, X: Any, y: Any) -> Tensor:
        """Record X's columns and their moments, and return it standardised."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        table = read_inputs(self, X, None, reset=True)
        self._columns = column_names(X)
        self._inputs = Standardizer.of(table, signed=True)
        return self._inputs.for_fitting(table)

    def _default_groups(self, full_structure: bool) -> tuple[str, ...]:
        """Return the prior groups of each member, where `n_members` is not given."""
        return GROUPS

    def _new_network(self, x: Tensor, y: Tensor, outputs: int, seed: int) -> nn.Module:
        """Return one member's network at its starting weights."""
        with CPU:
            return mlp(x.shape[1], self.hidden, outputs, activation=self.activation, seed=seed)

    @differentiable()
    def _fit_committee(self, x: Tensor, y: Tensor, outputs: int, likelihood: Likelihood) -> None:
        """Set `posteriors_` and `calibration_`, from standardised data."""
        rows, columns = x.shape
        random = check_random_state(self.random_state)

        def new_network() -> nn.Module:
            return self._new_network(x, y, outputs, random.randint(2**31 - 1))

        networks = [new_network()]
        weights = sum(parameter.numel() for parameter in networks[0].parameters())
        method = choose_method(weights, rows, columns, outputs, self.structure, smooth=self.activation != "relu")
        if self.n_members is None:
            groups = self._default_groups(as_structure(method.structure).is_full)
        else:
            check_count("n_members", self.n_members)
            groups = (GROUPS * self.n_members)[: self.n_members]
        networks += [new_network() for _ in groups[1:]]
        models = [Model(network, likelihood, Prior(groups=name)) for network, name in zip(networks, groups)]

        members = fit_members(models, (x, y), method, self.n_jobs, bool(self.verbose))
        self._refit_trailing_members(members, models, (x, y), method)
        for message, category in dict.fromkeys(warning for member in members for warning in member.warnings):
            # One member that found no signal does no harm beside others that did.
            if category is not NoSignalWarning or all((message, category) in member.warnings for member in members):
                warn(message, category)
        self.posteriors_: list[LaplacePosterior] = [member.posterior for member in members]
        self.calibration_: Calibration = self._fit_calibration(x, y) if self.calibrate else UNCALIBRATED

    def _refit_trailing_members(
        self, members: list[Member], models: list[Model], data: tuple[Tensor, Tensor], method: Laplace
    ) -> None:
        """Replace each member that useless columns misled by a fit with the prior of the first, which has ARD."""
        x, y = data
        if not is_long(x):
            return
        prior = models[0].prior
        least = members[0].posterior.log_evidence - TRAILING * y.numel()
        trailing = [
            index
            for index, member in enumerate(members)
            if models[index].prior.groups != prior.groups and member.posterior.log_evidence < least
        ]
        again = [models[index].replace(prior=prior) for index in trailing]
        for index, member in zip(trailing, fit_members(again, data, method, self.n_jobs, bool(self.verbose))):
            members[index] = member

    @property
    def _quadratics(self) -> list[LocalQuadratic]:
        return [posterior._quadratic for posterior in self.posteriors_]

    def _fit_calibration(self, x: Tensor, y: Tensor) -> Calibration:
        return calibrate_by_leave_one_out(self._quadratics, (x, y), bool(self.verbose))

    # Results

    @property
    def relevance_(self) -> dict[str, float]:
        """By column: how far the predictions move when it is shuffled, from 0 to 1 for the column that moves most."""
        check_is_fitted(self, "posteriors_")
        # A member without ARD has fitted a little chance structure in every column.
        best = max(self.posteriors_, key=lambda member: (member.model.grouping.n_inputs, member.log_evidence))
        effects = permutation_effects(best) * (self._inputs.scale != 0)
        names = self._columns or [f"x{column}" for column in range(self.n_features_in_)]
        return dict(zip(names, (effects / effects.max().clamp(min=1e-300)).tolist()))

    def standardise(self, X: Any) -> Tensor:
        """Return X as the networks of `posteriors_` take it."""
        check_is_fitted(self, "posteriors_")
        return self._inputs(read_inputs(self, X, self._columns, reset=False))

    def _in_user_units(self, mixture: Any) -> OutputMixture:
        """Turn a prediction of the standardised targets into one of the user's."""
        return mixture

    def predictive(self, X: Any) -> Predictive:
        """Return the whole distribution of the targets, in the units of `fit`. Classes are indices into `classes_`."""
        return self._predictive(X, self._in_user_units)

    def _predictive_of_table(self, table: Any) -> Predictive:
        """Return `predictive` of a table whose column names the caller has checked and dropped."""
        table = as_numbers(table, "X")
        if table.shape[1] != self.n_features_in_:
            raise ValueError(f"X has {table.shape[1]} columns, but the fit had {self.n_features_in_}.")
        x = self._inputs(table)
        return linearised_predictive(self._quadratics, x, False, self.calibration_, self._in_user_units)

    @property
    def _has_class_labels(self) -> bool:
        """Whether y was one column of labels, for which `predictive` gives indices into `classes_`."""
        return hasattr(self, "classes_") and self._label_type is None

    def _predictive(self, X: Any, transform: Callable[[Any], OutputMixture]) -> Predictive:
        x = self.standardise(X)
        return linearised_predictive(self._quadratics, x, bool(self.verbose), self.calibration_, transform)

    # Saving

    def to_state(self) -> State:
        check_is_fitted(self, "posteriors_")
        state = super().to_state()
        for name in state["fitted"].keys() & {"inputs", "targets"}:
            state["fitted"][name] = tuple(state["fitted"][name])
        return state | {"members": [posterior.to_state() for posterior in self.posteriors_]}

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        fitted = dict(state["fitted"])
        for name in fitted.keys() & {"inputs", "targets"}:
            fitted[name] = Standardizer(*fitted[name])
        estimator = super().from_state(state | {"fitted": fitted}, user_code)
        estimator.posteriors_ = [restore(member, user_code) for member in state["members"]]
        return estimator
