"""Tables of named parameters, and of quantities that are derived from them."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import check_level, ignore_warning, warn
from laplacebnn.core.posterior import Posterior
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.table import Table
from laplacebnn.likelihoods.general.coordinates import all_coordinates, likelihood_values
from laplacebnn.priors.named import entry_names

COLUMNS = ("estimate", "std", "lower", "upper")
#: The draws behind a table of parameters, or fewer if they would hold more than `DRAWN_NUMEL` numbers.
DRAWS = 20_000
DRAWN_NUMEL = 2**24
#: Those behind a derived quantity, of which each takes a call.
DERIVED_DRAWS = 4000
#: A summary lists at most this many parameters.
SHOWN_PARAMETERS = 40

#: Each parameter's values [S, ...], by name.
NamedValues: TypeAlias = Mapping[str, Tensor]


class ParameterTable(Table):
    """A table that shows each row to the digits that its standard deviation warrants."""

    def __init__(self, names: Sequence[Any], columns: Tensor, label: str = "parameter") -> None:
        super().__init__(label, {name: dict(zip(COLUMNS, row)) for name, row in zip(names, columns.T.tolist())})

    def _format_row(self, row: dict[str, Any]) -> list[str]:
        estimate, std, lower, upper = row.values()
        if not std:
            return [f"{estimate:.10g}", "0", "-", "-"]

        def digits(value: float) -> int:
            ratio = abs(value) / std
            return min(15, 3 + math.floor(math.log10(ratio) + 0.5)) if 1 < ratio < math.inf else 3

        return [f"{value:#.{digits(value)}g}".rstrip(".") for value in (estimate, std, lower, upper)]


def affordable_draws(count: int, size: int) -> int:
    """Return `count`, or fewer if so many draws of `size` numbers would take too much memory."""
    return max(100, min(count, DRAWN_NUMEL // size))


def flattened(values: NamedValues) -> tuple[list[str], Tensor]:
    """Return the name of each entry, and their values [S, entries] in float64."""
    names = [entry for name, value in values.items() for entry in entry_names(name, value.shape[1:])]
    return names, torch.cat([value.reshape(len(value), -1).double() for value in values.values()], 1)


def summarise_draws(draws: Tensor, level: float) -> Tensor:
    """Return the mean, the standard deviation and the ends of the central interval [4, n] of draws [S, n]."""
    # Measured from one of them, a constant has exactly its value and no spread.
    offsets = (draws - draws[0]).cpu()
    ends = torch.from_numpy(np.quantile(offsets.numpy(), [(1 - level) / 2, (1 + level) / 2], axis=0))
    first = draws[0].cpu()
    return torch.stack([first + offsets.mean(0), offsets.std(0), *(first + ends)])


class DerivedFunction:
    """A user's function of some parameters, run on each of S sets of their values.

    Attributes
    ----------
    shape : torch.Size
        The shape of its result, once it has run.
    needs_hyperparameters : bool
        Whether an argument names one of the likelihood's parameters, which are `others`.
    """

    def __init__(self, function: Callable[..., Any], names: Sequence[str], others: Sequence[str], numpy: bool) -> None:
        if not callable(function):
            raise TypeError("derived takes a function of the parameters, such as lambda rate: 1 / rate.")
        self._function = function
        self._numpy = numpy
        self.shape = torch.Size()
        #: The parameter that each argument stands for.
        self._arguments: dict[str, str] = {}
        for argument in inspect.signature(function).parameters.values():
            # A parameter of a submodule goes by the last part of its name.
            matches = [name for name in names if name == argument.name]
            matches = matches or [name for name in names if name.endswith(f".{argument.name}")]
            if argument.kind == argument.VAR_KEYWORD:
                self._arguments |= {name: name for name in names if name not in self._arguments.values()}
            elif len(matches) == 1:
                self._arguments[argument.name] = matches[0]
            elif argument.default is argument.empty and argument.name in others:
                self._arguments[argument.name] = argument.name
            elif argument.default is argument.empty:
                raise ValueError(f"The function needs {argument.name!r}, but the parameters are {[*names, *others]}.")
        self.needs_hyperparameters = not set(self._arguments.values()) <= set(names)

    def __call__(self, values: NamedValues) -> Tensor:
        """Return its results [S, n], flattened."""
        count = len(next(iter(values.values())))
        columns = {key: values[name].to(CPU, torch.float64, copy=True) for key, name in self._arguments.items()}
        rows = [{key: column[row] for key, column in columns.items()} for row in range(count)]
        # numpy's functions take tensors, with a notice that concerns torch and not the user.
        with np.errstate(all="ignore"), ignore_warning("__array_wrap__"):
            results = np.array([self._call(row) for row in rows])
        self.shape = torch.Size(results.shape[1:])
        return torch.from_numpy(results.reshape(count, -1))

    def _call(self, arguments: dict[str, Tensor]) -> np.ndarray:
        given = {key: value.numpy()[()] for key, value in arguments.items()} if self._numpy else arguments
        try:
            result = self._function(**given)
        except (ValueError, ArithmeticError) as error:
            if isinstance(error, ValueError) and not any(word in str(error) for word in ("math domain", "expected a")):
                raise
            result = math.nan  # `math` raises where torch and numpy give NaN
        items = result if isinstance(result, list | tuple) else [result]
        values = np.array([np.asarray(item, dtype=float) for item in items])
        return values if items is result else values[0]


def defined_draws(results: Tensor) -> Tensor:
    """Return the draws [S, n] of a derived quantity at which it is finite, and warn of any others."""
    defined = results.isfinite().all(1)
    if defined.sum() < 2:
        raise ValueError("The function is NaN or infinite all over the posterior.")
    if (share := defined.double().mean()) < 0.99:
        warn(f"The function is NaN or infinite on {1 - share:.0%} of the posterior, which is left out.")
    return results[defined]


class PosteriorWithParameters(Posterior):
    """A posterior that can report its model's named parameters. By default it does so from draws."""

    @differentiable()
    def parameters(self, level: float = 0.95) -> Table:
        """Return a table of each named parameter's `estimate` and `std`, and the `lower` and `upper` of its interval.

        The named parameters are a curve's, the ones in `Prior(parameters=)`, or a density's coordinates. A vector has a
        row for each entry, such as "height[0]". A fixed one has a `std` of 0. Laplace's estimate is the mode, and its
        interval is Student-t where beta was estimated. A curve's skewed parameter has its profile interval, whose end
        is infinite where the data set no limit. The other methods give the mean, and quantiles of draws.

        Parameters
        ----------
        level : float
            The probability of each central interval.

        Returns
        -------
        Table
            `table[name][column]` is a float.

        Examples
        --------
        >>> x = torch.linspace(-1, 1, 20)[:, None]
        >>> y = 2 * x + 0.1 * torch.sin(50 * x)
        >>> line = lb.curve(lambda x, slope, offset: slope * x + offset, {"slope": 1.0, "offset": 0.0})
        >>> post = lb.fit(line, (x, y))
        >>> round(post.parameters()["slope"]["estimate"], 1)
        2.0
        """
        check_level("level", level)
        return ParameterTable(*self._summarise_parameters(level))

    @differentiable()
    def hyperparameters(self, level: float = 0.95) -> Table:
        """Return a table, like that of `parameters`, of the noise and of the likelihood's other parameters.

        "noise" is the standard deviation beta^-1/2, beyond any sigma. One that was held has a `std` of 0. Where a
        parameter runs to its limit, as a dispersion may, its interval reaches that limit too. Rows that depend on each
        other add "sd(a)" and "corr(a, b)" for what is pooled, and "ar[1]" or "length" and "white" for their noise.

        Parameters
        ----------
        level : float
            The probability of each central interval.

        Returns
        -------
        Table
            `table[name][column]` is a float.

        Examples
        --------
        >>> x = torch.linspace(-1, 1, 20)[:, None]
        >>> y = 2 * x + 0.1 * torch.sin(50 * x)
        >>> post = lb.fit(lb.curve(lambda x, slope: slope * x, {"slope": 1.0}), (x, y))
        >>> noise = post.hyperparameters()["noise"]
        >>> noise["lower"] < 0.07 < noise["upper"]
        True
        """
        check_level("level", level)
        if not self._likelihood_values():
            return ParameterTable([], torch.empty(4, 0))
        return ParameterTable(*self._summarise_hyperparameters(level))

    def _likelihood_values(self) -> NamedValues:
        return likelihood_values(self.model.likelihood, 1) if self.model.has_predictive else {}

    def _summarise_hyperparameters(self, level: float) -> tuple[list[str], Tensor]:
        """Return the name of each entry, and its four columns. By default each is held."""
        _, (values,) = flattened(self._likelihood_values())
        return all_coordinates(self.model.likelihood).row_names, torch.stack([values, 0 * values, values, values])

    def _tuned_parameter_lines(self) -> dict[str, str]:
        """Return the summary's line for each of the likelihood's parameters, other than beta."""
        likelihood = self.model.likelihood
        if not likelihood.tuned_parameters:
            return {}
        rows = [own for own in self.hyperparameters().items() if not (likelihood.has_beta and "noise" in own[0])]
        interval = " (95%: {lower:.4g} to {upper:.4g})"
        return {name: f"{row['estimate']:.4g}" + interval.format(**row) * (row["std"] > 0) for name, row in rows}

    @differentiable()
    def derived(self, function: Callable[..., Any], level: float = 0.95) -> Any:
        """Return the estimate and the error bar of a function of the parameters, allowing for their correlations.

        Under Laplace the variance is the delta method's, g'A^-1 g with g the function's gradient, unless draws show
        the function to be far from linear. The other methods apply the function to their draws.

        Parameters
        ----------
        function : callable
            Its arguments name the parameters that it needs, and any of the `hyperparameters`, such as `shape`. They are
            tensors, or for a numpy curve arrays.
        level : float
            The probability of the central interval.

        Returns
        -------
        dict, or Table
            The `estimate`, `std`, `lower` and `upper`. A function with several values gives a table of such rows.

        Examples
        --------
        >>> x = torch.linspace(-1, 1, 20)[:, None]
        >>> y = 2 * x + 0.1 * torch.sin(50 * x)
        >>> line = lb.curve(lambda x, slope, offset: slope * x + offset, {"slope": 1.0, "offset": 0.0})
        >>> post = lb.fit(line, (x, y))
        >>> round(post.derived(lambda slope: 1 / slope)["estimate"], 1)
        0.5
        """
        check_level("level", level)
        names = list(self.model.named_values(self._central_values()))
        derived = DerivedFunction(function, names, list(self._likelihood_values()), self.model.uses_numpy)
        columns = self._summarise_derived(derived, level)
        table = ParameterTable(entry_names("", derived.shape), columns)
        return table if columns.shape[1] > 1 else next(iter(table.values()))

    def _central_values(self) -> Tensor:
        return self.sample(1, seed=0)

    def parameter_draws(self, count: int = DRAWS) -> NamedValues:
        """Return about `count` draws [S, ...] of each named parameter. They are the same on every call."""
        count = affordable_draws(count, self.model.dim)
        return self.model.named_values(self._low_variance_sample(self._most_draws(count), seed=0))

    def _most_draws(self, count: int) -> int:
        return count

    def _low_variance_sample(self, n: int, *, seed: int | None) -> Tensor:
        """Draw weights [n, P] for an average. They need not be independent."""
        return self.sample(n, seed=seed)

    def _summarise_parameters(self, level: float) -> tuple[list[str], Tensor]:
        names, draws = flattened(self.parameter_draws())
        return names, summarise_draws(draws, level)

    def _summarise_derived(self, function: DerivedFunction, level: float) -> Tensor:
        return summarise_draws(defined_draws(function(self.parameter_draws(DERIVED_DRAWS))), level)

    def _correlations(self) -> tuple[list[str], Tensor]:
        names, draws = flattened(self.parameter_draws())
        return names, torch.corrcoef((draws - draws[0]).T).reshape(len(names), -1).nan_to_num(0)

    def _details(self) -> list[str]:
        if not self.model.has_named_parameters:
            return []
        header, *rows = repr(self.parameters()).split("\n")
        lines = ["", header + "  (95%)", *rows[:SHOWN_PARAMETERS]]
        if len(rows) > SHOWN_PARAMETERS:
            return [*lines, f"and {len(rows) - SHOWN_PARAMETERS:,} more, in parameters()"]
        names, matrix = self._correlations()
        pairs = (matrix.triu(1).abs() >= 0.5).nonzero().tolist()
        pairs.sort(key=lambda pair: -abs(float(matrix[pair[0], pair[1]])))
        if pairs:
            lines += ["", "strongest correlations"]
        return lines + [f"  {matrix[a, b]:+.3f}  {names[a]}, {names[b]}" for a, b in pairs[:6]]
