"""A prediction whose rows come from two different fits."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from laplacebnn.core.saving.serialize import State, Stateful, UserCode
from laplacebnn.data.targets import Targets
from laplacebnn.prediction.predictive import Predictive


class RoutedPredictive(Predictive):
    """The rows at which `is_second` [N] holds are those of the second of the `parts`, and the rest the first's."""

    kind = "routed_predictive"

    def __init__(self, parts: Sequence[Predictive], is_second: Tensor) -> None:
        super().__init__(parts[0].likelihood, (), parts[0].example_output, False)
        self._parts = parts
        self._is_second = is_second

    def __len__(self) -> int:
        return len(self._is_second)

    def mapped(self, function: Any) -> Predictive:
        raise NotImplementedError("Map each of the parts, before they are joined.")

    def evaluate(self, method: str, *arguments: Any, y: Targets | None = None, copies: int = 1) -> Tensor:
        results = [
            part.evaluate(method, *arguments, y=None if y is None else y[rows], copies=copies)
            for part, rows in zip(self._parts, (~self._is_second, self._is_second))
        ]
        return in_given_order(results, self._is_second)

    def to_state(self) -> State:
        return Stateful.to_state(self) | {"parts": self._parts, "is_second": self._is_second}

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        return cls(state["parts"], state["is_second"])


def in_given_order(parts: Sequence[Tensor], is_second: Tensor) -> Tensor:
    """Join the results of the rows that are not second and of those that are, along the first axis."""
    return torch.cat(list(parts))[is_second.argsort(stable=True).argsort()]
