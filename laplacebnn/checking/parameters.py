"""Judging an approximation in its parameters: a density's, a curve's or a linear model's."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.checking.pareto import reliable_below, smoothed
from laplacebnn.checking.report import Report
from laplacebnn.checking.stein import stein_test
from laplacebnn.mcmc.chains import Chains
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.optimize.whitening import Whitening

#: The covariance comes from this many draws for each coordinate, up to this many coordinates.
DRAWS_PER_COORDINATE = 50
MOST_COORDINATES = 1000
#: An approximation fails if a standard deviation is off by this factor, or a mean by this many of them.
WIDTH_FACTOR = 1.8
LARGEST_SHIFT = 0.7
#: Short chains see only part of an error, so less drift than that fails.
DRIFT_FACTOR = 1.45
LARGEST_DRIFT = 0.5


class _Fault(NamedTuple):
    description: str
    #: How much each coordinate has to do with it.
    blame: Tensor
    names: list[str]


def check_points(posterior: Any, log_joint: LogJoint) -> Report:
    """Judge the posterior by every test that it and its target allow."""
    size = len(log_joint.start)
    # The target is evaluated at fewer draws where it is costly, or where the draws would fill the memory.
    count = max(500, min(4000, int(250 * log_joint.free_chains / log_joint.n_batches)))
    is_joint = size <= MOST_COORDINATES
    count = min(max(count, 4 * size * is_joint), max(100, 2**26 // size))
    with torch.no_grad():
        points, log_q = posterior.points_and_log_q(count)
    if log_q is None and not log_joint.has_gradient:
        return Report.unjudged("its target has no gradient, and it has no density to weigh its draws by.")
    if len(points) <= size and is_joint:
        verdict = f"{len(points)} particles cannot describe {size} dimensions. Use more of them, or HMC."
        return Report(ok=False, verdict=verdict)

    chunks = points.split(8 * log_joint.free_chains)
    gradients = None
    if log_joint.has_gradient:
        log_p, gradients = (torch.cat(parts).double() for parts in zip(*map(log_joint.value_and_grad, chunks)))
    else:
        log_p = torch.cat([log_joint.log_prob(chunk) for chunk in chunks])
    usable = log_p.isfinite() if gradients is None else log_p.isfinite() & gradients.isfinite().all(1)
    if usable.double().mean() < 0.99:
        verdict = f"The target is 0 or NaN at {1 - usable.double().mean():.0%} of its draws. Pass support=, or use HMC."
        return Report(ok=False, verdict=verdict)

    report = Report(ok=True, verdict="")
    log_weights = None
    has_weights = False
    if log_q is not None:
        log_ratios = log_p.where(usable, -math.inf) - log_q
        smoothed_ratios, k = smoothed(log_ratios.cpu().numpy())
        effective_share = 1 / float(log_ratios.softmax(0).square().sum()) / len(points)
        # The Pareto k of nearly equal weights describes only their few levels.
        has_weights = k < reliable_below(len(points)) or effective_share > 0.99
        log_weights = log_p.new_tensor(smoothed_ratios)
        log_evidence = float(log_weights.logsumexp(0)) - math.log(len(points))
        report = replace(report, pareto_k=k, log_evidence=None if posterior.model.why_no_evidence else log_evidence)

    faults: list[_Fault | None] = []
    has_chains = False
    if gradients is not None:
        whitening = _whitening(posterior, points.double(), is_joint)
        report, fault = _by_stein(report, posterior.model, points[usable].double(), gradients[usable], whitening)
        has_chains = log_joint.n_batches <= 10  # every step of a chain reads all the minibatches
        faults.append(fault or (_by_chains(log_joint, points[usable], whitening) if has_chains else None))
    if log_weights is not None and has_weights:
        values, _ = posterior.model.constrain(points)
        faults.append(_moved(posterior.model, values, values, log_weights.softmax(0), "Importance weights"))
    fault = next(filter(None, faults), None)
    if fault is None and not has_weights and not (has_chains and is_joint):
        if report.pareto_k is None:
            return Report.unjudged("it is too large for these tests, and has no density to weigh its draws by.")
        verdict = f"Its importance weights have a Pareto k of {report.pareto_k:.2f}, so it misses part of its target."
        remedy = "Use HMC, or a richer family." if log_joint.has_gradient else "Use a richer family."
        return replace(report, ok=False, verdict=f"{verdict} {remedy}")
    return _with_verdict(report, fault, has_weights, posterior.converged)


def _with_verdict(report: Report, fault: _Fault | None, has_weights: bool, converged: bool) -> Report:
    doubt = "" if has_weights or report.log_evidence is None else " Pareto k is too high to trust the corrected ln Z."
    if fault is None:
        stopped = "" if converged else " That is so although its fit stopped early."
        agreement = f"Its means and standard deviations agree with its target's.{stopped}{doubt}"
        return replace(report, verdict=f"{agreement} No test can see a mode that it never visits.")
    order = fault.blame.argsort(descending=True)[:3]
    worst = tuple(fault.names[index] for index in order[fault.blame[order] >= fault.blame.max() / 2].tolist())
    verdict = f"{fault.description}, most in {', '.join(map(repr, worst))}. Use HMC, or a richer family.{doubt}"
    return replace(report, ok=False, verdict=verdict, worst=worst)


def _whitening(posterior: Any, points: Tensor, is_joint: bool) -> Whitening:
    """Return the approximation's mean and a root of its covariance. More draws of it cost no gradient."""
    size = points.shape[1]
    if not is_joint:
        return Whitening(points.mean(0), points.std(0))
    if DRAWS_PER_COORDINATE * size > len(points):
        with torch.no_grad():
            points = posterior.points_and_log_q(DRAWS_PER_COORDINATE * size)[0].double()
    # Through QR, since the coordinates may be all but collinear.
    offsets = points - points.mean(0)
    upper = torch.linalg.qr(offsets, mode="r").R / (len(points) - 1) ** 0.5
    upper.diagonal().copy_(upper.diagonal().where(upper.diagonal() != 0, 1e-150))
    return Whitening(points.mean(0), upper.T)


def _by_stein(
    report: Report, model: Any, points: Tensor, gradients: Tensor, whitening: Whitening
) -> tuple[Report, _Fault | None]:
    """Add the widths to the report, and return any fault in them or in the mean that is beyond chance."""
    test = stein_test(points, gradients, whitening.scale)
    widths = test.ratios.clamp(min=0).sqrt()
    report = replace(report, widths=(float(widths.min()), float(widths.max())))
    too_narrow = test.ratios + 2 * test.errors < WIDTH_FACTOR**-2
    too_wide = test.ratios - 2 * test.errors > WIDTH_FACTOR**2
    if (too_narrow | too_wide).any():
        excess = widths.clamp(min=1e-12).log().abs().where(too_narrow | too_wide, 0)
        index = int(excess.argmax())
        blame = test.directions[index].abs() if whitening.dense else excess
        description = f"Along its worst direction it has {widths[index]:.2g} times its target's width"
        if test.ratios[index] <= 0:
            description = "It lies across a dip or a bend of its target"
        return report, _Fault(description, blame, model.point_names)
    shifts = (test.shifts.abs() - 2 * test.shift_errors) * widths.min().clamp(max=1)
    if shifts.max() > LARGEST_SHIFT:
        description = f"Its mean is off by about {test.shifts.abs()[shifts.argmax()]:.2g} standard deviations"
        return report, _Fault(description, shifts, model.point_names)
    return report, None


def _by_chains(log_joint: LogJoint, points: Tensor, whitening: Whitening) -> _Fault | None:
    """Return a fault if short chains of HMC, started from the draws, drift away from them.

    The best Gaussian satisfies Stein's identity whatever its target, so only this sees that it misses a funnel.
    """
    count = max(32, 2 * log_joint.free_chains)
    starts = points[torch.arange(count, device=points.device) % len(points)]
    chains = Chains(log_joint, Whitening(whitening.loc.to(points), whitening.scale), starts, 6)
    chains.step_size = 1.5 * chains.step_size
    draws = []
    for _ in range(24):
        acceptance = chains.advance().acceptance_rate
        # One step size for all, since a chain's own would depend on where it is, and bias it.
        chains.step_size = chains.step_size * (acceptance.mean() - 0.7).exp().to(points)
        draws.append(chains.points)
    model = log_joint.model.in_user_units()
    after, _ = model.constrain(torch.cat(draws[len(draws) // 2 :]))
    weights = after.new_full((len(after),), 1 / len(after), dtype=torch.float64)
    return _moved(model, model.constrain(points)[0], after, weights, "Short chains of HMC from its draws")


def _moved(model: Any, before: Tensor, after: Tensor, weights: Tensor, by: str) -> _Fault | None:
    """Return a fault if the weighted values `after` [S, dim] have other moments than those `before`."""
    offsets = after.double() - before.double().mean(0)
    mean = weights @ offsets
    std = (weights @ (offsets - mean).square()).sqrt()
    # A coordinate that never varies, as a rare switch may not, gives NaN.
    log_ratios = (std / before.double().std(0)).log().nan_to_num(0)
    shifts = (mean.abs() / std).nan_to_num(0)
    if log_ratios.abs().max() > math.log(DRIFT_FACTOR):
        ratio = float(log_ratios[log_ratios.abs().argmax()].exp())
        description = f"{by} multiply a standard deviation by {ratio:.2g}"
        return _Fault(description, log_ratios.abs(), model.entry_names)
    if shifts.max() > LARGEST_DRIFT:
        return _Fault(f"{by} move a mean by {shifts.max():.2g} standard deviations", shifts, model.entry_names)
    return None
