"""A prediction whose rows come from two different fits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from laplacebnn.core.saving.serialize import State, Stateful, UserCode
from laplacebnn.data.targets import Targets
from laplacebnn.prediction.predictive import Predictive


class RoutedPredictive(Predictive):
    """The rows at which `is_second` [N] holds are those of the second of the `parts`, and the rest the first's."""

    kind = "routed_predictive"

    def __init__(
        self, parts: Sequence[Predictive], is_second: Tensor, conditions: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__(parts[0].likelihood, (), parts[0].example_output, False, conditions)
        self._parts = parts
        self._is_second = is_second

    def __len__(self) -> int:
        return len(self._is_second)

    def mapped(self, function: Any) -> Predictive:
        """Map each of the parts, whose `rows` count from its own first."""
        return RoutedPredictive([part.mapped(function) for part in self._parts], self._is_second, self.conditions)

    def given(self, conditions: Mapping[str, Any]) -> Predictive:
        known = super().given(conditions).conditions
        parts = [part.given({name: own[rows] for name, own in known.items()}) for part, rows in self._with_rows()]
        return RoutedPredictive(parts, self._is_second, known)

    def _with_rows(self) -> Iterator[tuple[Predictive, Tensor]]:
        return zip(self._parts, (~self._is_second, self._is_second))

    def evaluate(self, method: str, *arguments: Any, y: Targets | None = None, copies: int = 1) -> Tensor:
        results = [
            part.evaluate(method, *arguments, y=None if y is None else y[rows], copies=copies)
            for part, rows in self._with_rows()
        ]
        return in_given_order(results, self._is_second)

    def to_state(self) -> State:
        return Stateful.to_state(self) | {
            "parts": self._parts,
            "is_second": self._is_second,
            "conditions": self.conditions,
        }

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        return cls(state["parts"], state["is_second"], state.get("conditions"))


def in_given_order(parts: Sequence[Tensor], is_second: Tensor) -> Tensor:
    """Join the results of the rows that are not second and of those that are, along the first axis."""
    return torch.cat(list(parts))[is_second.argsort(stable=True).argsort()]
