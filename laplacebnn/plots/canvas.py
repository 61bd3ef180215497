"""What all the plots share: axes, colours, legends, and showing a user's text literally."""

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter

#: Okabe and Ito's palette, which people with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, VERMILION, GREEN = COLOURS[:3]
GREY = "#666666"
MARKERS = "os^DvP"
#: Text properties that stop matplotlib from typesetting a user's text as mathematics.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def series_style(index: int) -> dict[str, Any]:
    """Return the colour and the marker of a series. The two cycles differ in length, so 42 series look different."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def labelled_axes(ax: Axes | None, xlabel: str, ylabel: str, height: float = 4.2) -> Axes:
    """Label `ax`, or the axes of a new figure, and return them.

    Call this after every check and computation, so that an error leaves no empty figure behind.
    """
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=(6.4, height), layout="constrained")
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, or None for a new figure, not {type(ax).__name__}.")
    ax.set_xlabel(xlabel, **LITERAL_TEXT)
    ax.set_ylabel(ylabel, **LITERAL_TEXT)
    return ax


def category_axes(ax: Axes | None, xlabel: str, ylabel: str, names: Sequence[str]) -> Axes:
    """Return labelled axes with one row for each name, the first on top. A new figure grows with the rows."""
    height = min(1.2 + 0.3 * max(len(names), 3), 40)
    ax = labelled_axes(ax, xlabel, ylabel, height)
    ax.set_yticks(range(len(names)), names, **LITERAL_TEXT)
    ax.set_ylim(len(names) - 0.4, -0.6)
    return ax


def label_dates(ax: Axes) -> None:
    """Label a horizontal axis of dates briefly, so that the labels do not overlap."""
    ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))


def set_literal_label(artist: Artist, text: str) -> None:
    """Label `artist` with a user's text, which `legend` shows exactly as it is.

    matplotlib hides a label that is empty or starts with an underscore, and typesets dollar signs. The label itself is
    escaped, in case the user draws their own legend.
    """
    escaped = text.replace("$", r"\$")
    if not text or text.startswith("_"):
        escaped = " " + escaped
    artist.set_label(escaped)
    vars(artist)["literal_label"] = text


def legend(ax: Axes, columns: int = 1) -> None:
    """Draw the legend, with any text from `set_literal_label` unescaped."""
    handles, labels = ax.get_legend_handles_labels()
    box = ax.legend(handles, labels, loc="best", ncols=columns, fontsize="small", framealpha=0.9)
    for handle, text in zip(handles, box.get_texts()):
        if hasattr(handle, "literal_label"):
            text.set(text=handle.literal_label, **LITERAL_TEXT)
