"""The result of a check."""

import textwrap
from dataclasses import dataclass
from typing import Self

from laplacebnn.core.posterior import summary


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `check` found. It is true if the approximation passed.

    Attributes
    ----------
    ok : bool
        Whether it passed. One that could not be judged has not.
    judged : bool
        Whether any test could be applied.
    verdict : str
        What was found, in words, with a remedy if it failed.
    worst : tuple of str
        The parameters that are furthest off, worst first.
    widths : (float, float) or None
        By Stein's identity, the least and the greatest ratio of the approximation's standard deviation to the
        target's, over all directions.
    pareto_k : float or None
        The tail index of the importance weights p/q. It is None where q has no density.
    log_evidence : float or None
        ln Z, corrected by the importance weights. Trust it only if `pareto_k` is below 0.7.
    """

    ok: bool
    verdict: str
    judged: bool = True
    worst: tuple[str, ...] = ()
    widths: tuple[float, float] | None = None
    pareto_k: float | None = None
    log_evidence: float | None = None

    @classmethod
    def unjudged(cls, reason: str) -> Self:
        return cls(ok=False, judged=False, verdict=f"This posterior cannot be judged, because {reason}")

    @property
    def label(self) -> str:
        """The verdict in one word."""
        if not self.judged:
            return "unjudged"
        return "ok" if self.ok else "FAILS"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = {"verdict": self.label}
        if self.worst:
            lines["worst"] = ", ".join(self.worst)
        if self.widths is not None:
            lines["widths"] = f"{self.widths[0]:.3g} to {self.widths[1]:.3g} times the target's"
        if self.pareto_k is not None:
            lines["Pareto k"] = f"{self.pareto_k:.2f}"
        if self.log_evidence is not None:
            lines["ln Z"] = f"{self.log_evidence:,.3f}"
        return summary(textwrap.fill(self.verdict, 100), lines)
