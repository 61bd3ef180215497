"""Planar and radial flows (Rezende and Mohamed 2015), invertible at any value of their parameters."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vecdot
from torch.nn.functional import softplus

from laplacebnn.core.errors import check_count
from laplacebnn.core.random import normal
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.priors.support import Range
from laplacebnn.variational.family import Approximation, Draw, Family, scale_of

#: The floor under a layer's positive parameters, so that its determinant never rounds to 0.
FLOOR = 1e-6


def _positive(raw: Tensor) -> Tensor:
    """Map real numbers to numbers above `FLOOR`, by a softplus that is 1 at 0."""
    return FLOOR + (1 - FLOOR) * softplus(raw + math.log(math.e - 1))


@dataclass(frozen=True)
class FlowFamily(Family, ABC):
    """A kind of flow. It holds no parameters: its methods take them as one unconstrained tensor, `raw`.

    `raw` is [layers, ..., n], with n numbers for each layer. Its middle axes broadcast against points [..., D].
    """

    layers: int = 8
    learning_rate = 0.02
    max_draws = 128
    min_steps = 3000
    annealing_steps = 1500

    def __post_init__(self) -> None:
        check_count("layers", self.layers)

    def numel(self, size: int) -> int:
        return 4 * (self.layers + 1) * size

    def least_numel(self, size: int) -> int:
        return self.layers * (size + 1)

    def build(self, whitening: Whitening, ranges: list[Range]) -> Approximation:
        return FlowApproximation(whitening, Flow(self, whitening.loc))

    @abstractmethod
    def identity(self, like: Tensor) -> Tensor:
        """Return random raw parameters at which the flow is the identity.

        Parameters
        ----------
        like : Tensor [D]
            Gives the dimension, the dtype and the device.

        Returns
        -------
        Tensor [layers, n]
            n is 2D + 1 for a planar flow, and D + 2 for a radial one.
        """

    @abstractmethod
    def forward(self, raw: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the layers f in turn. A density changes as ln q(f(z)) = ln q(z) - ln |det df/dz|.

        Parameters
        ----------
        raw : Tensor [layers, ..., n]
            Any real numbers. The middle axes broadcast against the leading axes of z.
        z : Tensor [..., D]

        Returns
        -------
        image : Tensor [..., D]
        log_det : Tensor [...]
            ln |det df/dz| of the whole flow.
        """

    @abstractmethod
    def inverse(self, raw: Tensor, z: Tensor) -> Tensor:
        """Undo `forward`.

        Parameters
        ----------
        raw : Tensor [layers, ..., n]
            Any real numbers. The middle axes broadcast against the leading axes of z.
        z : Tensor [..., D]

        Returns
        -------
        Tensor [..., D]
            The points whose image is z.
        """


@loadable_option
@dataclass(frozen=True)
class Planar(FlowFamily):
    """A flow of `layers` maps z + u tanh(w'z + b), each with w'u > -1.

    A layer's raw parameters are sqrt(D) u, sqrt(D) w and b. Then u is moved along w, so that w'u > -1.

    Parameters
    ----------
    layers : int
        The number of maps. More of them fit stranger shapes, and take longer.

    Examples
    --------
    >>> flow = lb.variational.Planar(4)  # fit it by lb.VI(flow), or use its maps directly
    >>> z = torch.tensor([[0.5, -1.0]]).double()
    >>> _ = torch.manual_seed(0)
    >>> raw = flow.identity(z[0]) + 0.3
    >>> image, log_det = flow.forward(raw, z)
    >>> log_det.shape, torch.allclose(flow.inverse(raw, image), z)
    (torch.Size([1]), True)
    """

    name = "planar"

    def identity(self, like: Tensor) -> Tensor:
        raw = normal(like, self.layers, 2 * len(like) + 1)
        raw[:, : len(like)] = 0
        return raw

    def _constrained(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return each layer's u, w and b, and 1 + w'u, which is its determinant where w'z + b = 0."""
        size = raw.shape[-1] // 2
        u, w = (raw[..., :-1] * size**-0.5).chunk(2, -1)
        b = raw[..., -1:]
        w_dot_u = vecdot(w, u)[..., None]
        central_det = _positive(w_dot_u)
        u = u + (central_det - 1 - w_dot_u) * w / vecdot(w, w)[..., None].clamp(min=1e-20)
        return u, w, b, central_det

    def forward(self, raw: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        all_u, all_w, all_b, central_dets = self._constrained(raw)
        shared_parameters = raw.ndim == z.ndim == 2
        activations = []
        for u, w, b in zip(all_u, all_w, all_b):
            a = torch.addmv(b, z, w)[:, None] if shared_parameters else vecdot(z, w)[..., None] + b
            activation = a.tanh()
            z = torch.addcmul(z, activation, u)
            activations.append(activation)
        squares = torch.cat(activations, -1).square()
        determinants = squares + central_dets[..., 0].movedim(0, -1) * (1 - squares)
        return z, determinants.log().sum(-1)

    def inverse(self, raw: Tensor, z: Tensor) -> Tensor:
        for u, w, b, central_det in reversed(list(zip(*self._constrained(raw)))):
            a = _solve_planar(vecdot(z, w)[..., None] + b, central_det - 1)
            z = z - a.tanh() * u
        return z


def _solve_planar(image: Tensor, w_dot_u: Tensor) -> Tensor:
    """Solve a + w'u tanh(a) = image for a.

    The left side rises with a, so bisection finds the root. Newton steps then polish it, and carry the gradients.
    """
    with torch.no_grad():
        a = image.clone()
        step = w_dot_u.abs()
        for _ in range(36):
            step = step / 2
            a -= step * (a + w_dot_u * a.tanh() - image).sign()
    for _ in range(2):
        a = a - (a + w_dot_u * a.tanh() - image) / (1 + w_dot_u * (1 - a.tanh().square()))
    return a


@loadable_option
@dataclass(frozen=True)
class Radial(FlowFamily):
    """A flow of `layers` maps z + b (z - z0) / (a + |z - z0|), each with a > 0 and b > -a.

    A layer's raw parameters are z0, a and c = a + b. The last two go through a softplus that is 1 at 0.

    Parameters
    ----------
    layers : int
        The number of maps. More of them fit stranger shapes, and take longer.

    Examples
    --------
    >>> flow = lb.variational.Radial(4)  # fit it by lb.VI(flow), or use its maps directly
    >>> z = torch.tensor([[0.5, -1.0]]).double()
    >>> _ = torch.manual_seed(0)
    >>> raw = flow.identity(z[0]) + 0.3
    >>> image, log_det = flow.forward(raw, z)
    >>> log_det.shape, torch.allclose(flow.inverse(raw, image), z)
    (torch.Size([1]), True)
    """

    name = "radial"

    def identity(self, like: Tensor) -> Tensor:
        raw = normal(like, self.layers, len(like) + 2)
        raw[:, -2:] = 0
        return raw

    def _constrained(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each layer's z0, a and c."""
        return raw[..., :-2], _positive(raw[..., -2:-1]), _positive(raw[..., -1:])

    def forward(self, raw: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        origins, all_a, all_c = self._constrained(raw)
        radii = []
        for origin, a, c in zip(origins, all_a, all_c):
            offset = z - origin
            r = torch.linalg.vector_norm(offset, dim=-1, keepdim=True)
            z = torch.addcmul(origin, offset, (c + r) / (a + r))
            radii.append(r)
        # The determinants of all layers at once, with the layers along the last axis.
        r = torch.cat(radii, -1)
        a = all_a[..., 0].movedim(0, -1)
        c = all_c[..., 0].movedim(0, -1)
        log_radial_stretch = (r * (r + 2 * a) + a * c).log() - 2 * (a + r).log()
        log_tangential_stretch = ((c + r) / (a + r)).log()
        return z, (log_radial_stretch + (z.shape[-1] - 1) * log_tangential_stretch).sum(-1)

    def inverse(self, raw: Tensor, z: Tensor) -> Tensor:
        for origin, a, c in reversed(list(zip(*self._constrained(raw)))):
            image = torch.linalg.vector_norm(z - origin, dim=-1, keepdim=True)
            # The radius is the positive root of r^2 + (c - image) r - a image, in the form that does not cancel.
            larger = ((c - image).abs() + ((c - image).square() + 4 * a * image).sqrt()) / 2
            r = larger.where(image > c, a * image / larger)
            z = origin + (z - origin) * (a + r) / (c + r)
        return z


class Flow(nn.Module):
    """An invertible map of points [S, D]: the family's layers, then a shift and a scale for each coordinate.

    It starts as the identity. In both directions, `reach` multiplies the shift, as in `Whitening`.
    """

    def __init__(self, family: FlowFamily, like: Tensor) -> None:
        super().__init__()
        self.family = family
        self.raw = nn.Parameter(family.identity(like))
        self.shift_and_rho = nn.Parameter(like.new_zeros(2, len(like)))

    def forward(self, z: Tensor, reach: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the image [S, D] of z, and the log determinant of the Jacobian [S]."""
        z, log_det = self.family.forward(self.raw, z)
        scale, log_scale = scale_of(self.shift_and_rho[1])
        shift = self.shift_and_rho[0] * reach
        return torch.addcmul(shift, z, scale), log_det + log_scale.sum()

    def inverse(self, z: Tensor, reach: Tensor | float = 1.0) -> Tensor:
        """Return the points [S, D] whose image is z."""
        centred = z - self.shift_and_rho[0] * reach
        scale, _ = scale_of(self.shift_and_rho[1])
        return self.family.inverse(self.raw, centred / scale)


class FlowApproximation(Approximation):
    """A flow in whitened coordinates, applied to a standard normal or to the draws of `base`.

    The flow's last shift and scale do the work of a learned diagonal base, and need no step size of their own.
    A `base` has `sample(count)`, which gives points [count, P], and `log_prob(points)`, which gives [S].
    """

    def __init__(self, whitening: Whitening, flow: Flow, base: Any = None) -> None:
        super().__init__(whitening)
        self.flow = flow
        self.base = base

    def draw(self, count: int, paired: bool = False) -> Draw:
        if self.base is None:
            start = self.whitening.noise(count, paired)
            log_base = self.whitening.log_normal(start)
        else:
            points = self.base.sample(count)
            start = self.whitening.inverse(points)
            log_base = self.base.log_prob(points)
        end, log_det = self.flow(start, self.whitening.reach)
        return Draw(self.whitening(end), log_base - log_det)

    def log_probs(self, points: Tensor) -> Tensor:
        start = self.flow.inverse(self.whitening.inverse(points), self.whitening.reach)
        log_base = self.whitening.log_normal(start) if self.base is None else self.base.log_prob(self.whitening(start))
        _, log_det = self.flow(start)
        return (log_base - log_det)[:, None]
