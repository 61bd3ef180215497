"""Targets with what is known about each: a weight, an error bar, a limit, its trials, its exposure or its links."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from laplacebnn.core.arrays import has_mask
from laplacebnn.core.posterior import Immutable
from laplacebnn.data.inputs import as_tensor, column_names
from laplacebnn.data.links import Links, LinkTable, join_links
from laplacebnn.data.target_options import common_index, read_arguments, row_labels

#: What may be known of a target, each with the value that says nothing. An entry here is sliced, joined and saved
#: with the values, and reaches the likelihood through its `given`. `width` is `upper` less the value.
DEFAULTS = {
    "weight": 1.0,
    "sigma": 0.0,
    "left_censored": False,
    "right_censored": False,
    "width": 0.0,
    "trials": 1.0,
    "exposure": 1.0,
}
#: The options that a prediction takes too, since they are known before the target is.
CONDITIONS = ("trials", "exposure")


class Targets(Immutable):
    """Targets with weights, known errors, limits, trials, exposures, groups or positions. They stand wherever `y` does.

    Each option is one value for all, one for each row, or one for each entry of `values`. Indexing selects rows.

    Parameters
    ----------
    values : tensor, array, series or data frame, [n] or [n, ...]
        Where the weight is 0 a value may be NaN. Under the mask of a masked array the weight is 0.
    weight : optional
        A frequency: 2 counts as the row twice, and 0 as no row. It is not a precision, for which see `sigma`.
    sigma : optional
        A known standard deviation. The noise variance is sigma^2 + 1/beta.
    left_censored, right_censored : boolean, optional
        True where the true value is at most, or at least, the one given.
    upper : optional
        The true value lies between the one given and this, both included. Where the two are equal it was measured,
        and where this is infinite it is right-censored.
    trials : optional
        Under `Binomial`, the number of trials of which the values count the successes.
    exposure : optional
        For counts, the time, area or number at risk. The mean is the exposure times the rate that the model gives.
    group : optional
        A label for each row, such as its subject, batch or site. The rows of a group share the parameters that vary
        `by_group`, or else an offset.
    position : [n] or [n, D], optional
        Each row's time or coordinates. The Gaussian noise of near rows is then correlated, within each group.
        Dates count in days.
    covariance : [n, n], optional
        A known covariance of the errors, in the place of `sigma`, which is then the root of its diagonal.

    Attributes
    ----------
    values, weight, sigma, left_censored, right_censored, upper, trials, exposure : Tensor or None
        The arguments as tensors. Each option has as many axes as `values`, and broadcasts against it.
    group, position, covariance
        The labels as a list, and the other two as tensors. Each is None if it was not given.

    Examples
    --------
    >>> y = lb.Targets([0.5, 1.2, 3.1], sigma=[0.2, 0.1, 0.3], left_censored=[True, False, False])
    >>> y[:2]
    Targets(values of shape (2,), sigma, left_censored)
    """

    values: Tensor
    weight: Tensor | None = None
    sigma: Tensor | None = None
    left_censored: Tensor | None = None
    right_censored: Tensor | None = None
    width: Tensor | None = None
    trials: Tensor | None = None
    exposure: Tensor | None = None
    links: Links | None = None
    #: False if every weight is known to be positive.
    _may_have_gaps = False
    #: A data frame's or series' labels of the rows, and its names of the columns.
    _index: Any = None
    _names: tuple[str, ...] | None = None

    def __init__(
        self,
        values: Any,
        *,
        weight: Any = None,
        sigma: Any = None,
        left_censored: Any = None,
        right_censored: Any = None,
        upper: Any = None,
        trials: Any = None,
        exposure: Any = None,
        group: Any = None,
        position: Any = None,
        covariance: Any = None,
    ) -> None:
        given = {"weight": weight, "sigma": sigma, "left_censored": left_censored, "right_censored": right_censored}
        given |= {"upper": upper, "trials": trials, "exposure": exposure}
        self._index = common_index({"values": values, **given, "group": group, "position": position})
        self._names = variable_names(values)
        tensor, options = read_arguments(values, given)
        self._may_have_gaps = "weight" in options and not (options["weight"] > 0).all()
        vars(self).update(options, values=tensor)
        if group is None and position is None and covariance is None:
            return
        table = LinkTable.read(tensor.shape[:1].numel(), group, position, covariance)
        shape = tensor.shape[:1] + (1,) * (tensor.ndim - 1)
        vars(self)["links"] = Links((table,), torch.arange(table.size, device=tensor.device).view(shape))
        if table.covariance is not None:
            if sigma is not None or tensor.numel() != table.size:
                raise ValueError("covariance is that of one target in each row, and takes the place of sigma.")
            vars(self)["sigma"] = table.covariance.diagonal().sqrt().view(shape).to(tensor.device)

    @classmethod
    def unchecked(
        cls, values: Tensor, options: dict[str, Tensor] | None = None, gaps: bool = True, links: Links | None = None
    ) -> "Targets":
        """Wrap tensors that already have the right axes and values. `gaps` says that a weight may be 0."""
        targets = object.__new__(cls)
        vars(targets)["values"] = values
        if options:
            vars(targets).update(options, _may_have_gaps=gaps and "weight" in options)
        if links is not None:
            vars(targets)["links"] = links
        return targets

    @property
    def shape(self) -> torch.Size:
        """The shape of `values`."""
        return self.values.shape

    @property
    def device(self) -> torch.device:
        """The device of `values`."""
        return self.values.device

    @property
    def names(self) -> tuple[str, ...] | None:
        """The names of the columns, if the values came as a data frame or a named series."""
        return self._names

    @property
    def row_labels(self) -> Any:
        """The index that the pandas arguments shared, or None."""
        return self._index

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Targets":
        if isinstance(rows, tuple) and rows[1:] == (...,):  # as scikit-learn's splitters index
            rows = rows[0]
        if isinstance(rows, tuple):
            raise IndexError("Targets take one index, which selects rows.")
        if hasattr(rows, "to_numpy"):
            rows = np.array(rows)
        return self.map(lambda tensor: tensor[rows])

    def __repr__(self) -> str:
        known = "".join(f", {name}" for name in [*self.options, *self.link_names]).replace("width", "upper")
        return f"Targets(values of shape {tuple(self.shape)}{known})"

    @property
    def options(self) -> dict[str, Tensor]:
        """What is known beside the values, by name. It is empty for plain targets."""
        return {name: option for name, option in vars(self).items() if name in DEFAULTS and option is not None}

    @property
    def link_names(self) -> tuple[str, ...]:
        """Which of "group", "position" and "covariance" were given."""
        return () if self.links is None else self.links.names

    @property
    def group(self) -> list[Any] | None:
        table = self.links and self.links.table(["group"])
        return None if not table or table.group is None else [table.labels[code] for code in table.group.tolist()]

    @property
    def position(self) -> Tensor | None:
        position = self.links and self.links.table(["position"]).position
        return position.squeeze(1) if isinstance(position, Tensor) else None

    @property
    def covariance(self) -> Tensor | None:
        return None if self.links is None else self.links.table(["covariance"]).covariance

    @property
    def may_have_gaps(self) -> bool:
        """Whether any weight may be 0."""
        return self._may_have_gaps

    @property
    def entry_weights(self) -> Tensor:
        """The weight of each target, in the shape of the values."""
        weight = self.values.new_ones((), dtype=torch.float64) if self.weight is None else self.weight
        return weight.expand(self.shape)

    @property
    def row_weights(self) -> Tensor:
        """How often each row counts, [n]: the largest of its targets' weights."""
        return self.entry_weights.reshape(len(self), -1).amax(1)

    @property
    def conditions(self) -> dict[str, Tensor]:
        """Those of the `options` that a prediction takes too."""
        return {name: option for name, option in self.options.items() if name in CONDITIONS}

    @property
    def upper(self) -> Tensor | None:
        """The upper end of each value's interval, or None if there are no intervals."""
        return None if self.width is None else self.values + self.width

    @property
    def censored(self) -> Tensor | None:
        """Which values are limits or the lower ends of intervals, or None if none can be."""
        kinds = (self.left_censored, self.right_censored, None if self.width is None else self.width > 0)
        flags = [kind for kind in kinds if kind is not None]
        return reduce(torch.logical_or, flags) if flags else None

    @property
    def is_measured(self) -> Tensor:
        """Which values are neither missing nor limits, in their own shape."""
        observed = self.entry_weights > 0
        return observed if self.censored is None else observed & ~self.censored

    @property
    def needs_each_term(self) -> bool:
        """Whether more is known of the targets than a weight for each row."""
        return any(name != "weight" or not is_by_row(option) for name, option in self.options.items())

    def map(self, function: Callable[[Tensor], Tensor]) -> "Targets":
        """Apply a function of the rows to the values and to each option."""
        options = {name: function(option) for name, option in self.options.items()}
        links = self.links and self.links.map(function)
        return Targets.unchecked(function(self.values), options, self._may_have_gaps, links)

    def with_links(self, links: Links | None) -> "Targets":
        """Return the targets with these links, whose index takes the values' axes."""
        links = links and links.map(lambda rows: rows.reshape(len(rows), *[1] * (self.values.ndim - 1)))
        return Targets.unchecked(self.values, self.options, self._may_have_gaps, links)

    def with_values(self, values: Tensor, **options: Tensor) -> "Targets":
        """Return targets with other values, and perhaps other options. No weight may become 0."""
        return Targets.unchecked(values, self.options | options, self._may_have_gaps, self.links)

    def with_weight(self, weight: Tensor) -> "Targets":
        """Return the targets with this weight in the place of their own. One that is 1 throughout is left out."""
        options = self.options | {"weight": weight}
        if (weight == 1).all():
            del options["weight"]
        return Targets.unchecked(self.values, options, bool((weight == 0).any()), self.links)

    def unweighted(self) -> "Targets":
        """Return the targets with the weight 1 wherever it is not 0, as a prediction scores them."""
        return self if self.weight is None else self.with_values(self.values, weight=self.weight.sign())

    def at_most_once(self) -> "Targets":
        """Return the targets with one copy of each: a weight above 1 becomes 1."""
        return self if self.weight is None else self.with_values(self.values, weight=self.weight.clamp(max=1))

    def entrywise(self) -> "Targets":
        """Return the targets with each option in the shape of the values, so that any reshaping can be mapped."""
        return self.map(lambda tensor: tensor.expand(self.shape))

    def repeated(self, count: int) -> "Targets":
        """Return `count` copies of the targets, one after another."""
        return self.map(lambda tensor: tensor.expand(count, *tensor.shape).flatten(0, 1))

    def cast(self, dtype: torch.dtype) -> "Targets":
        """Return the targets with their real numbers in this dtype. Labels and flags keep their own."""
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def variable_names(values: Any) -> tuple[str, ...] | None:
    """Return a data frame's column names, or a series' name, or None if there are no names."""
    if isinstance(values, Targets):
        return values.names
    columns = column_names(values)
    if columns or isinstance(values, Tensor):
        return columns
    name = getattr(values, "name", None)
    return None if name in (None, "") else (str(name),)


def check_same_order(x: Any, y: Any, name: str = "y") -> None:
    """Refuse inputs and a series, a frame or `Targets` that have the same labels of their rows, in another order."""
    index = row_labels(x)
    own = y.row_labels if isinstance(y, Targets) else row_labels(y)
    if index is None or own is None or index.equals(own):
        return
    if len(index) == len(own) and set(index) == set(own):
        common_index({"x": x, name: own.to_series()})


def in_order_of(x: Any, **options: Any) -> dict[str, Any]:
    """Return the options, unless one has the labels of the rows of `x` in another order."""
    for name, value in options.items():
        if value is not None:
            check_same_order(x, value, name)
    return options


def as_targets(y: Any) -> Targets:
    """Convert the user's `y`. Below the public functions, targets are never a bare tensor."""
    if has_mask(y):
        y = Targets(y)
    if not isinstance(y, Targets):
        return Targets.unchecked(as_tensor(y, "y").detach())
    return y.with_values(as_tensor(y.values, "y"))


def is_by_row(field: Tensor) -> bool:
    """Return whether an option has one entry for each row."""
    return field.numel() == len(field)


def join(parts: Sequence[Targets]) -> Targets:
    """Concatenate targets along their rows. Any option that a part lacks is filled in."""
    values = torch.cat([part.values for part in parts])
    given = [part.options for part in parts]
    fields = {}
    for name, default in DEFAULTS.items():
        present = [own[name] for own in given if name in own]
        if not present:
            continue
        row_shape = torch.broadcast_shapes(*(field.shape[1:] for field in present))
        filler = present[0].new_full((), default)
        pieces = [own.get(name, filler).expand(part.shape[:1] + row_shape) for own, part in zip(given, parts)]
        fields[name] = torch.cat(pieces)
    links = join_links([part.links for part in parts])
    return Targets.unchecked(values, fields, any(part.may_have_gaps for part in parts), links)


def _collate(rows: list[Targets], *, collate_fn_map: Any = None) -> Targets:
    return join([row.map(lambda tensor: tensor[None]) for row in rows])


# This table is torch's documented way to let a `DataLoader` stack a new type.
default_collate_fn_map[Targets] = _collate


def links_for(fitted: Any, y: Any) -> dict[str, Any]:
    """Return the links of the targets that a posterior's `predictive` takes, as its keywords."""
    return {name: getattr(y, name) for name in getattr(fitted, "links", ()) if isinstance(y, Targets)}
