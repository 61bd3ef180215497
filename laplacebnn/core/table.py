"""A small table of results."""

import html
from collections.abc import Iterator, Mapping
from typing import Any


class Table(Mapping[str, dict[str, Any]]):
    """Named rows of named values, as `parameters()` and `compare` return.

    It prints as text and shows in a notebook. It is also a read-only mapping, so `table[row]` is a dict of the row's
    values by column, and iterating gives the rows' names.

    Examples
    --------
    >>> table = lb.fit(lb.Density(lambda z: -(z - 3).square().sum(1) / 2, 2)).parameters()
    >>> first, second = table
    >>> list(table[first]), round(table[first]["estimate"], 1)
    (['estimate', 'std', 'lower', 'upper'], 3.0)
    """

    _note = ""  # for pickles that were made without it

    def __init__(self, label: str, rows: Mapping[str, dict[str, Any]], note: str = "") -> None:
        self._label = label
        self._rows = dict(rows)
        self._note = note

    def __getitem__(self, name: str) -> dict[str, Any]:
        return dict(self._rows[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def to_frame(self) -> Any:
        """Return the table as a data frame. This needs pandas.

        Returns
        -------
        pandas.DataFrame [rows, columns]
            Its index holds the rows' names.
        """
        import pandas

        return pandas.DataFrame(list(self._rows.values()), index=pandas.Index(list(self._rows), name=self._label))

    def _cells(self) -> list[list[str]]:
        """Return the text of every cell, row by row, with the header first."""
        header = [self._label, *next(iter(self._rows.values()), ())]
        return [header, *([str(name), *self._format_row(self._rows[name])] for name in self._shown())]

    def _shown(self) -> list[Any]:
        return list(self._rows)

    def _format_row(self, row: dict[str, Any]) -> list[str]:
        return [_format_value(value) for value in row.values()]

    def __repr__(self) -> str:
        # A line break inside a name would spoil the alignment.
        rows = [[" ".join(cell.split()) for cell in row] for row in self._cells()]
        name_width, *value_widths = [max(map(len, column)) for column in zip(*rows)]
        lines = []
        for name, *values in rows:
            aligned = [value.rjust(width) for value, width in zip(values, value_widths)]
            lines.append("  ".join([name.ljust(name_width), *aligned]))
        return "\n".join([*lines, self._note] if self._note else lines)

    def _repr_html_(self) -> str:
        header, *rows = self._cells()
        body = "".join(_html_row(cells, "td") for cells in rows)
        note = f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(self._note)}</p>' if self._note else ""
        # The classes stop a notebook from typesetting a name that holds dollar signs.
        opening = '<table class="tex2jax_ignore mathjax_ignore">'
        return f"{opening}<thead>{_html_row(header, 'th')}</thead><tbody>{body}</tbody></table>{note}"


def _html_row(cells: list[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _format_value(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if not isinstance(value, float):
        return str(value)
    if abs(value) >= 100:
        return f"{value:,.1f}"
    if abs(value) >= 0.01 or value == 0:
        return f"{value:.3f}"
    return f"{value:.1e}"
