"""What an estimator keeps for the rows of groups that it has not seen."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from laplacebnn.core.messages import abridged
from laplacebnn.core.saving.serialize import State, UserCode
from laplacebnn.estimators.encoder import Encoder, Features
from laplacebnn.estimators.fingerprints import Fingerprints
from laplacebnn.estimators.groups import is_identifier
from laplacebnn.estimators.stack import Stack


@dataclass(frozen=True)
class NewGroups:
    """The groups of the training rows, and the `stack` that was fitted with each held out whole.

    Attributes
    ----------
    known : Fingerprints or None
        Without them no row can be told to be of a known group, and the estimator's own stack serves every row.
    stack : Stack or None
    """

    count: int
    was_given: bool
    known: Fingerprints | None = None
    stack: Stack | None = None

    def is_new(self, features: Features) -> Tensor:
        """Return which rows [n] go to the `stack`."""
        if self.known is None:
            return torch.zeros(len(features.x), dtype=torch.bool, device=features.x.device)
        return self.known.find(features.cells) == len(self.known.points)

    def describe(self, encoder: Encoder) -> str:
        found = f"{self.count:,} {'given' if self.was_given else 'found'}"
        if self.known is None:
            return f"{found}; no column tells them apart, so every row is predicted as of a new group"
        names = abridged(repr(encoder.columns[index].name) for index in self.known.columns)
        return f"{found}, known by {names}; a row of a new group goes to other networks: {self.stack}"

    def to_state(self) -> State:
        return vars(self) | {
            "known": self.known and self.known.to_state(),
            "stack": self.stack and self.stack.to_state(),
        }

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        known = state["known"] and Fingerprints(*state["known"])
        return cls(
            state["count"], state["was_given"], known, state["stack"] and Stack.from_state(state["stack"], user_code)
        )


def anonymous(features: Features, encoder: Encoder, key: tuple[int, ...]) -> Features:
    """Return the features with the `key`'s identifiers blank, since a new group's name says nothing."""
    is_kept = torch.tensor(
        [i not in key or not is_identifier(own) for i, own in enumerate(encoder.columns)], device="cpu"
    )
    return Features(
        features.x.where(is_kept[encoder.owners], 0), features.unknown & is_kept, features.cells.where(is_kept, 0)
    )
