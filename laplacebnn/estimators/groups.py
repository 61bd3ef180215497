"""Groups of rows, such as a patient's visits: finding them in a table, and the columns by which one is known again."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from scipy import stats
from torch import Tensor

from laplacebnn.data.labels import in_order_of_rows, read_labels
from laplacebnn.estimators.columns import FEW_LEVELS, NAME_OF_IDENTIFIER, CategoryColumn, Column
from laplacebnn.estimators.encoder import Encoder
from laplacebnn.estimators.rows import Rows
from laplacebnn.likelihoods.general.calibration import hat_functions

NAME_OF_UNIT = re.compile(rf"{NAME_OF_IDENTIFIER.pattern}|(?i:subject|patient|participant|group)")
FEWEST_GIVEN = 3
#: Groups that were not given must be at least this many, and the cube root of the rows. Fewer are a fixed factor.
FEWEST_FOUND = 5
#: They must have this many rows on average, and explain this share of the variance by a test at this level.
LEAST_SIZE = 1.5
LEAST_SHARE = 0.1
LEVEL = 1e-3
#: Or else they must be `_are_units` of this many rows.
LEAST_UNIT = 4
#: A column joins a key if this share of the pairs that agree in the key agree in it too, beyond chance.
AGREEMENT = 0.3
#: The smooth fit that groups must improve on has this many knots in each number, and reads at most this many rows.
KNOTS = 6
MOST_ROWS = 20_000
MOST_FEATURES = 600
#: Only so many numbers are tried as keys.
MOST_NUMBERS = 24
#: A few values of one number are a designed sweep, and no identifier, unless this share of their effect is rough.
ROUGH = 0.2


class Grouping(NamedTuple):
    """The group [n] of each row, and the `key` columns that tell which group a later row is of, if any do."""

    codes: Tensor
    key: tuple[int, ...]
    was_given: bool


def read_groups(groups: Any, rows: int) -> Tensor:
    """Return the user's labels as numbers [rows]."""
    if np.ndim(groups) == 0:
        raise ValueError(
            f"groups must have a label for each of the {rows} rows, but it is {groups!r}. Pass the column."
        )
    try:
        return read_labels(groups, rows)[1]
    except ValueError as error:
        raise ValueError(str(error).replace("group ", "groups ", 1)) from None


def given_grouping(rows: Rows, columns: Sequence[Column]) -> Grouping:
    """Return the rows' own groups. Their key is an identifier, or else the columns that are constant in each."""
    assert rows.groups is not None
    count = rows.group_count
    if count < FEWEST_GIVEN:
        raise ValueError(
            f"groups has {count} distinct labels, but holding some out takes {FEWEST_GIVEN}. Leave it out."
        )
    groups = rows.groups.numpy()
    levels = _levels(rows.cells)
    constant = [index for index, own in enumerate(levels) if own.any() and _count(_joint(groups, own)) == count]
    key = [index for index in constant if is_identifier(columns[index]) and _count(levels[index]) == count][:1]
    # A new group could well share a few coarse traits with a known one.
    if not key and any(_count(levels[index]) >= min(0.8 * count, FEW_LEVELS) for index in constant):
        key = constant if _count(_joint(*(levels[index] for index in constant))) >= 0.9 * count else []
    return Grouping(rows.groups, tuple(key) if len(groups) >= LEAST_SIZE * count else (), True)


def is_identifier(column: Column) -> bool:
    """Return whether a column's values are only names, which say nothing of a group that the fit has not seen."""
    return isinstance(column, CategoryColumn) or bool(NAME_OF_UNIT.fullmatch(column.name))


def find_grouping(rows: Rows, encoder: Encoder) -> Grouping | None:
    """Return the groups that share an identifier or some numbers, if they share part of their target too."""
    levels = _levels(rows.cells)
    keys = list(_candidate_keys(levels, encoder.columns))
    if not keys:
        return None
    fit = _SmoothFit(rows, encoder.owners)
    found = []
    for key in keys:
        codes = _joint(*(levels[index] for index in key))
        is_named = is_identifier(encoder.columns[key[0]])
        along = None if is_named else rows.cells[fit.rows][:, key].numpy()
        share = _share_of_groups(fit.residuals_without(key), _joint(codes[fit.rows]), along)
        is_shown = share >= LEAST_SHARE
        if is_shown or _are_units(codes, encoder.columns[key[0]], levels[key[0]], levels):
            found.append((is_shown, is_named, share, key, codes))
    if not found:
        return None
    *_, key, codes = max(found, key=lambda candidate: candidate[:3])
    return Grouping(in_order_of_rows(torch.from_numpy(codes)), key, False)


def _are_units(codes: ndarray, column: Column, first: ndarray, others: list[ndarray]) -> bool:
    """Return whether the table itself says that these are groups: by their column's name, or by a trait of each.

    `first` has the levels of that column, and `others` those of all. Groups may differ in the shape of their curves
    and not in their level, which the test of their means misses.
    """
    count = _count(codes)
    if count > len(codes) / LEAST_UNIT:
        return False
    # A column in other units is no second trait.
    traits = (
        own for own in others if count / 2 <= _count(own) <= count and abs(stats.spearmanr(own, first)[0]) < 0.9999
    )
    return bool(NAME_OF_UNIT.fullmatch(column.name)) or any(_count(_joint(codes, own)) == count for own in traits)


def _levels(cells: Tensor) -> list[ndarray]:
    return [_joint(column) for column in cells.numpy().T]


def _joint(*parts: ndarray) -> ndarray:
    """Return a code from 0 for each distinct combination of these values, or codes, [n]."""
    codes = np.unique(parts[0], return_inverse=True)[1]
    for part in parts[1:]:
        codes = np.unique(codes * _count(part) + part, return_inverse=True)[1]
    return codes


def _count(codes: ndarray) -> int:
    return int(codes.max()) + 1


def _candidate_keys(levels: list[ndarray], columns: Sequence[Column]) -> Iterator[tuple[int, ...]]:
    """Yield each identifier, and each set of numbers whose values recur together."""
    rows = len(levels[0])
    fewest = max(FEWEST_FOUND, rows ** (1 / 3))
    repeating = [index for index, own in enumerate(levels) if fewest <= _count(own) <= rows / LEAST_SIZE]
    numbers = [index for index in repeating if not is_identifier(columns[index])]
    yield from ((index,) for index in repeating if index not in numbers)
    if len(levels) == 1:
        return
    numbers = sorted(numbers, key=lambda index: -_count(levels[index]))[:MOST_NUMBERS]
    chance = {index: np.square(np.bincount(levels[index]) / rows).sum() for index in numbers}
    used: set[int] = set()
    for seed in numbers:
        if seed in used:
            continue
        key, codes = [seed], levels[seed]
        for index in numbers:
            if index in key or _agreement(codes, levels[index]) - chance[index] <= AGREEMENT * (1 - chance[index]):
                continue
            if _count(finer := _joint(codes, levels[index])) <= rows / LEAST_SIZE:
                key, codes = [*key, index], finer
        used.update(key)
        yield tuple(key)


def _agreement(codes: ndarray, other: ndarray) -> float:
    """Return the chance that a row agrees in `other` with a second row of its code, if it has one."""
    joint = _joint(codes, other)
    company = np.bincount(codes)[codes] - 1
    return float(((np.bincount(joint)[joint] - 1)[company > 0] / company[company > 0]).mean())


class _SmoothFit:
    """An additive ridge regression of the targets' ranks, or of their classes, on some of the `rows`."""

    def __init__(self, rows: Rows, owners: Tensor) -> None:
        self.rows = slice(None, None, -(-len(rows.x) // MOST_ROWS))
        x, y = rows.x[self.rows], rows.y.values[self.rows]
        blocks = [_basis(feature) for feature in x.T[:MOST_FEATURES].contiguous()]
        if sum(block.shape[1] for block in blocks) > min(MOST_FEATURES, len(x) / 3):
            blocks = list(x[:, :MOST_FEATURES].split(1, 1))
        self._owners = np.repeat(owners[: len(blocks)].numpy(), [block.shape[1] for block in blocks])
        self._design = _centred(torch.cat(blocks, 1).numpy())
        targets = stats.rankdata(y[:, :8], axis=0) if y.is_floating_point() else y.numpy()[:, None] == np.arange(8)
        self._targets = _centred(targets)
        self._gram = self._design.T @ self._design + np.eye(len(self._owners))
        self._products = self._design.T @ self._targets

    def residuals_without(self, columns: Sequence[int]) -> ndarray:
        used = ~np.isin(self._owners, columns)
        weights = np.zeros_like(self._products)
        weights[used] = np.linalg.solve(self._gram[np.ix_(used, used)], self._products[used])
        return self._targets - self._design @ weights


def _centred(table: ndarray) -> ndarray:
    return table - table.mean(0)


def _basis(feature: Tensor) -> Tensor:
    knots = feature.quantile(torch.linspace(0, 1, KNOTS, dtype=feature.dtype), interpolation="nearest").unique()
    return hat_functions(feature, knots)[:, 1:] if len(knots) > 2 else feature[:, None]


def _share_of_groups(residuals: ndarray, codes: ndarray, along: ndarray | None) -> float:
    """Return the share of the variance of residuals [n, C] that lies between groups, or 0 if chance could give it.

    With the values `along` [n, k] of the groups' numbers, only what is rough in each of them counts.
    """
    # A row alone cannot tell its group from its noise, which may be larger where values are rare.
    has_company = np.bincount(codes)[codes] > 1
    residuals, codes = residuals[has_company], np.unique(codes[has_company], return_inverse=True)[1]
    sizes = np.bincount(codes)
    count = len(sizes)
    if count < FEWEST_FOUND or not np.square(residuals).sum() > 0:
        return 0.0
    residuals = _centred(residuals)
    means = np.stack([np.bincount(codes, column) for column in residuals.T], 1) / sizes[:, None]
    within = np.square(residuals - means[codes]).sum() / (len(codes) - count)
    between = float(sizes @ np.square(means).sum(1)) / (count - 1)
    dof = count - 1.0
    if along is not None:
        traits = along[has_company][np.unique(codes, return_index=True)[1]]
        rough = min(_roughness(means, sizes, trait) for trait in traits.T)
        if traits.shape[1] == 1 and rough < ROUGH * between and count < 3 * FEW_LEVELS:
            return 0.0
        between, dof = min(between, rough), (count - 2) / 2
    if between < within * stats.f.isf(LEVEL, dof, len(codes) - count):
        return 0.0
    of_groups = (between - within) * count / len(codes)
    return float(of_groups / max(of_groups + within, 1e-300))


def _roughness(means: ndarray, sizes: ndarray, trait: ndarray) -> float:
    """Return the mean square between groups, from how far each mean is off the line through its neighbours'."""
    order = trait.argsort(kind="stable")
    means, sizes, trait = means[order], sizes[order], trait[order]
    span = trait[2:] - trait[:-2]
    right = np.divide(trait[1:-1] - trait[:-2], span, out=np.full(len(span), 0.5), where=span > 0)
    left = 1 - right
    errors = means[1:-1] - left[:, None] * means[:-2] - right[:, None] * means[2:]
    variances = 1 / sizes[1:-1] + left**2 / sizes[:-2] + right**2 / sizes[2:]
    return float((np.square(errors).sum(1) / variances).mean())
