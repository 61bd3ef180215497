"""What a fit assumes of a kind of model, unless the user says otherwise."""

from collections.abc import Callable
from typing import NamedTuple

from torch.distributions import Distribution


class Defaults(NamedTuple):
    """The choices that differ between a network, a `wide` one and a curve. `Network.defaults` picks them.

    They follow from the network and its prior, so a saved model has them again when it is loaded.

    Attributes
    ----------
    optimizer : str or None
        The name of the search that "auto" stands for. None chooses by whether the network is smooth.
    takes_other_optimizers : bool
        Whether the user may ask for another search.
    square_root : bool
        Whether the full curvature is kept as R, with H = R'R, since the Jacobian may be nearly singular.
    unit_scale : bool
        Whether targets and weights are of about unit scale, so that the default beta is a sensible start.
    may_have_hidden_units : bool
        Whether a nonlinear model is taken to have many modes and symmetries.
    student_tails : bool
        Whether predictions allow for the uncertainty of beta.
    refits_on_update : bool
        Whether `update` fits all rows again whenever it has kept them, because that costs little.
    learn : tuple of str
        The parameters that the evidence learns, unless `Evidence(learn=)` names others.
    start : callable, optional
        `start(module, x_mean, x_std, y_mean)` sets the learned parameters to suit the data, and returns their
        hyperpriors by name. alpha and beta then have weak hyperpriors too.
    checks : frozenset of str
        Which of the optional checks a fit runs: "gamma", "signal", "small columns", "confidence", "noise",
        "range" and "predictions" for networks, and "profile" and "approximation" for curves.
    """

    optimizer: str | None = None
    takes_other_optimizers: bool = True
    square_root: bool = False
    unit_scale: bool = True
    may_have_hidden_units: bool = True
    student_tails: bool = False
    refits_on_update: bool = False
    learn: tuple[str, ...] = ()
    start: Callable[..., dict[str, Distribution]] | None = None
    checks: frozenset[str] = frozenset(
        {"gamma", "signal", "small columns", "confidence", "noise", "range", "predictions"}
    )


NETWORK = Defaults()
#: For a few named parameters in any units.
PARAMETRIC = Defaults(
    optimizer="least_squares",
    square_root=True,
    unit_scale=False,
    may_have_hidden_units=False,
    student_tails=True,
    refits_on_update=True,
    checks=frozenset({"profile", "approximation"}),
)
