"""Plots of the evidence framework: the evidence at each round, the curvature's spectrum, and ARD's relevances."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy import ndarray

from laplacebnn.core.errors import check_count
from laplacebnn.plots.arguments import to_numpy
from laplacebnn.plots.canvas import BLUE, GREEN, GREY, VERMILION, category_axes, labelled_axes, legend, series_style
from laplacebnn.plots.fitted import FittedView


def evidence_history(fitted: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the log evidence of each round, with a star on the round that was kept. For VI, plot each step's objective.

    Parameters
    ----------
    fitted : a Laplace or VI posterior, or a fitted estimator, which gives a line for each of its networks
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, y))
    >>> lb.plots.evidence_history(post).get_ylabel()
    'log evidence (nats)'
    """
    if hasattr(fitted, "final_elbo"):
        return _elbo_history(fitted, ax)
    posteriors = _laplace_posteriors(fitted, "an evidence. evidence_history also takes a VI posterior")
    histories = [np.array([entry.log_evidence for entry in posterior.history]) for posterior in posteriors]
    kept_values = [posterior.log_evidence for posterior in posteriors]
    kept_rounds = [_kept_round(history, value) for history, value in zip(histories, kept_values)]

    ax = labelled_axes(ax, "round", "log evidence (nats)")
    for index, (posterior, history) in enumerate(zip(posteriors, histories)):
        label = f"network {index}, groups={posterior.model.prior.groups!r}" if len(posteriors) > 1 else "each round"
        rounds = np.arange(1, len(history) + 1)
        ax.plot(rounds, history, markersize=3, linewidth=1, label=label, **series_style(index))
    ax.plot(kept_rounds, kept_values, "*", color="black", markersize=11, markerfacecolor="white", label="kept")
    ax.xaxis.set_major_locator(_integer_ticks())
    # Repeating the kept values keeps the lowest of them from being taken for an outlier.
    _crop_low_outliers(ax, [*histories, np.tile(kept_values, 10)])
    legend(ax)
    return ax


def _elbo_history(posterior: Any, ax: Axes | None) -> Axes:
    ax = labelled_axes(ax, "step", "ELBO (nats)")
    ax.plot(np.arange(1, len(posterior.history) + 1), posterior.history, color=BLUE, linewidth=0.8)
    _crop_low_outliers(ax, [np.array(posterior.history)])
    return ax


def _kept_round(history: ndarray, log_evidence: float) -> int:
    """Return the round, from 1, nearest to `log_evidence`. The final search can repeat a value, so the last wins."""
    distances = abs(history - log_evidence)
    return len(history) - int(np.nanargmin(distances[::-1]))


def _integer_ticks() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def _crop_low_outliers(ax: Axes, histories: list[ndarray]) -> None:
    """Leave values off the y axis if they are so low that the rest would look flat, and say so in the x label."""
    histories = [history[np.isfinite(history)] for history in histories if np.isfinite(history).any()]
    if not histories:
        return
    values = np.concatenate(histories)
    top = values.max()
    typical_low = min(np.quantile(history, 0.2) for history in histories)
    bottom = typical_low - 2 * max(top - typical_low, 5)
    if values.min() < bottom - 3 * (top - bottom):
        ax.set_ylim(bottom, top + 0.06 * (top - bottom))
        note = f"; {(values < bottom).sum():,} below the scale, down to {values.min():,.0f}"
        ax.set_xlabel(ax.get_xlabel() + note)


def _laplace_posteriors(fitted: Any, needed: str) -> list[Any]:
    """Return the Laplace posteriors in `fitted`. For another method, the error says that it lacks what is `needed`."""
    posteriors = FittedView(fitted).posteriors
    if not posteriors:
        raise ValueError("This estimator's evidence networks earned no weight, so it kept none. Fit with n_members=1.")
    if not hasattr(type(posteriors[0]), "log_evidence"):
        raise ValueError(f"This is a {type(fitted).__name__}, and only a Laplace posterior has {needed}.")
    return posteriors


def spectrum(fitted: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the eigenvalues of beta H, largest first, with alpha as a horizontal line.

    The data determine the directions whose eigenvalues are above alpha, and gamma counts them (PRML 5.179). With
    several prior groups, the range of their alphas is shaded instead. A curve has no alpha.

    Parameters
    ----------
    fitted : a Laplace posterior, or a fitted estimator, which gives its network with the fewest prior groups
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, y))
    >>> lb.plots.spectrum(post).get_yscale()
    'log'
    """
    posterior = min(_laplace_posteriors(fitted, "a spectrum"), key=lambda member: len(member.groups))
    eigenvalues = to_numpy(posterior.eigenvalues)
    gamma = float(posterior.gamma.sum())
    rounding_error = 10 * torch.finfo(posterior.model.weights.dtype).eps * abs(eigenvalues).max()
    positive = eigenvalues > rounding_error
    negative = eigenvalues < -rounding_error
    n_zeros = len(eigenvalues) - positive.sum() - negative.sum()
    rank = np.arange(1, len(eigenvalues) + 1)

    xlabel = f"rank ({n_zeros:,} of {len(eigenvalues):,} are zero, and not drawn)" if n_zeros else "rank"
    ax = labelled_axes(ax, xlabel, "eigenvalue of βH")
    ax.set_yscale("log")
    marker = "o" if positive.sum() <= 300 else ""
    ax.plot(rank[positive], eigenvalues[positive], color=BLUE, marker=marker, markersize=3, label="eigenvalues")
    if negative.any():
        ax.plot(rank[negative], -eigenvalues[negative], "v", color=GREEN, markersize=4, label="negative, by size")
    if posterior.groups:
        _mark_alpha(ax, to_numpy(posterior.alpha), eigenvalues.max())
    ax.axvline(gamma, color=GREY, linestyle=":", label=f"gamma = {gamma:,.1f}")
    ax.xaxis.set_major_locator(_integer_ticks())
    legend(ax)
    return ax


def _mark_alpha(ax: Axes, alpha: ndarray, largest_eigenvalue: float) -> None:
    """Draw a line at alpha, or shade the range of several alphas."""
    low = alpha.min()
    high = alpha.max()
    if low == high:
        ax.axhline(low, color=VERMILION, linestyle="--", label=f"alpha = {low:.3g}")
        return
    label = f"alpha, {low:.3g} to {high:.3g} over {len(alpha)} groups"
    # A pruned group's alpha is huge, and showing it would flatten the eigenvalues.
    top = 100 * max(low, largest_eigenvalue)
    ax.axhspan(low, min(high, top), color=VERMILION, alpha=0.2, linewidth=0, label=label)
    if high > top:
        ax.set_ylim(top=top)


def _relevances(view: FittedView) -> list[tuple[str, float]]:
    """Return each input's name, and its prior standard deviation as a fraction of the largest."""
    if view.is_estimator:
        return list(view.fitted.relevance_.items())
    model = view.fitted.model
    n_inputs = model.weight_prior.grouping.n_inputs
    if not n_inputs:
        raise ValueError(
            f"Relevance needs ARD groups, and this prior has groups={model.prior.groups!r}. "
            'Fit with lb.Prior(groups="ard").'
        )
    prior_std = to_numpy(model.alpha[:n_inputs].rsqrt())
    if n_inputs > 1 and prior_std.min() == prior_std.max():
        raise ValueError(
            "Every input has the same alpha, so the ARD groups show no relevance. Tune them with lb.Laplace(), "
            "and fit any other method to that posterior's model."
        )
    return list(zip(_input_names(view, model.groups[:n_inputs]), prior_std / prior_std.max()))


def _input_names(view: FittedView, groups: Sequence[str]) -> Sequence[str]:
    """Return the name of the input behind each ARD group. A group's own name is like "0.weight[:, 3]"."""
    parameters = view.fitted.model.network.named_parameters()
    first_name, first_matrix = next((name, value) for name, value in parameters if value.ndim >= 2)
    if groups[0].rpartition("[")[0] != first_name:
        # The columns of a later layer are not the data's columns.
        return groups
    # A subset of the weights may leave some columns out, so the indices are read from the names.
    indices = [int(group.rpartition(" ")[2].rstrip("]")) for group in groups]
    if len(view.columns) == first_matrix.shape[1]:
        return [view.columns[index] for index in indices]
    return [f"x{index}" for index in indices]


def relevance(fitted: Any, *, top: int = 25, ax: Axes | None = None) -> Axes:
    """Draw a bar for each input, as a share of the longest.

    For a posterior it is the prior width alpha^-1/2 that ARD gave its weights, and for an estimator its `relevance_`.

    Parameters
    ----------
    fitted : a posterior whose prior has `groups="ard"`, or a fitted estimator
    top : int
        The most bars to draw.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(30, 2))
    >>> model = lb.Model(lb.mlp(2, (), 1, seed=0), prior=lb.Prior(groups="ard"))
    >>> post = lb.fit(model, (x, x[:, 1] + 0.1 * np.sin(50 * x[:, 0])))
    >>> [label.get_text() for label in lb.plots.relevance(post).get_yticklabels()]
    ['x1', 'x0']
    """
    check_count("top", top)
    view = FittedView(fitted)
    measure = "effect on the prediction" if view.is_estimator else "prior width"
    ranked = sorted(_relevances(view), key=lambda item: -item[1])
    names, values = zip(*ranked[:top])
    ylabel = "input" if len(ranked) <= top else f"top {top} of {len(ranked):,} inputs"
    ax = category_axes(ax, f"relevance ({measure}, as a share of the largest)", ylabel, names)
    bars = ax.barh(range(len(names)), values, color=BLUE)
    ax.bar_label(bars, fmt="%.2f", padding=3, fontsize="small")
    ax.set_xlim(0, 1.12)
    return ax
