"""Planar and radial flows (Rezende and Mohamed 2015), invertible at any value of their parameters."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.linalg import vecdot
from torch.nn.functional import softplus

from laplacebnn.core.errors import check_count
from laplacebnn.model.support import Range
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational.family import Approximation, Draw, Family, scale_of

#: The least slope of a layer, so that its determinant never rounds to 0.
FLOOR = 1e-6


def _positive(raw: Tensor) -> Tensor:
    """A softplus that is 1 at 0."""
    return FLOOR + (1 - FLOOR) * softplus(raw + math.log(math.e - 1))


@dataclass(frozen=True)
class FlowFamily(Family, ABC):
    """Raw parameters are [layers, ..., width], and broadcast against points [..., D]."""

    layers: int = 8
    rate, draws, least, annealing = 0.02, 128, 3000, 1500

    def __post_init__(self) -> None:
        check_count("layers", self.layers)

    def floats(self, size: int) -> int:
        return 4 * (self.layers + 1) * size

    def build(self, frame: Whitening, ranges: list[Range]) -> Approximation:
        return FlowApproximation(frame, Flow(self, frame.centre))

    @abstractmethod
    def identity(self, like: Tensor) -> Tensor:
        """Random raw parameters [layers, width] at which every layer leaves points like this as they are."""

    @abstractmethod
    def forward(self, raw: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The image of z, and the log determinant there."""

    @abstractmethod
    def inverse(self, raw: Tensor, z: Tensor) -> Tensor:
        """The point whose image is z."""


@dataclass(frozen=True)
class Planar(FlowFamily):
    """`layers` maps z + u tanh(w'z + b), each with w'u > -1.

    A layer's raw parameters are sqrt(D) u, sqrt(D) w and b, and u is then moved along w to keep that bound.
    """

    name = "planar"

    def identity(self, like: Tensor) -> Tensor:
        raw = like.new_empty(self.layers, 2 * len(like) + 1).normal_()
        raw[:, : len(like)] = 0
        return raw

    def _constrained(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """u, w, b, and the slope 1 + w'u."""
        size = raw.shape[-1] // 2
        (u, w), b = (raw[..., :-1] * size**-0.5).chunk(2, -1), raw[..., -1:]
        overlap = vecdot(w, u)[..., None]
        slope = _positive(overlap)
        return u + (slope - 1 - overlap) * w / vecdot(w, w)[..., None].clamp(min=1e-20), w, b, slope

    def forward(self, raw: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        *layers, slope = self._constrained(raw)
        heights = []
        for u, w, b in zip(*layers):
            heights.append(
                (torch.addmv(b, z, w)[:, None] if raw.ndim == z.ndim == 2 else vecdot(z, w)[..., None] + b).tanh()
            )
            z = torch.addcmul(z, heights[-1], u)
        squares = torch.cat(heights, -1).square()
        return z, (squares + slope[..., 0].movedim(0, -1) * (1 - squares)).log().sum(-1)

    def inverse(self, raw: Tensor, z: Tensor) -> Tensor:
        for u, w, b, slope in reversed(list(zip(*self._constrained(raw)))):
            # a + (slope - 1) tanh(a) rises with a, so bisection finds it. Newton's steps polish, and carry gradients.
            goal, gain = vecdot(z, w)[..., None] + b, slope - 1
            with torch.no_grad():
                a, step = goal.clone(), gain.abs()
                for _ in range(36):
                    step = step / 2
                    a -= step * (a + gain * a.tanh() - goal).sign()
            for _ in range(2):
                a = a - (a + gain * a.tanh() - goal) / (1 + gain * (1 - a.tanh().square()))
            z = z - a.tanh() * u
        return z


@dataclass(frozen=True)
class Radial(FlowFamily):
    """`layers` maps z + b (z - z0) / (a + |z - z0|), each with a > 0 and b > -a.

    A layer's raw parameters are z0, a and a + b. The last two go through a softplus that is 1 at 0.
    """

    name = "radial"

    def identity(self, like: Tensor) -> Tensor:
        raw = like.new_empty(self.layers, len(like) + 2).normal_()
        raw[:, -2:] = 0
        return raw

    def _constrained(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """z0, a, and a + b."""
        return raw[..., :-2], _positive(raw[..., -2:-1]), _positive(raw[..., -1:])

    def forward(self, raw: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        layers, radii = self._constrained(raw), []
        for origin, a, c in zip(*layers):
            offset = z - origin
            radii.append(torch.linalg.vector_norm(offset, dim=-1, keepdim=True))
            z = torch.addcmul(origin, offset, (c + radii[-1]) / (a + radii[-1]))
        r, (a, c) = torch.cat(radii, -1), (value[..., 0].movedim(0, -1) for value in layers[1:])
        along = (r * (r + 2 * a) + a * c).log() - 2 * (a + r).log()
        return z, (along + (z.shape[-1] - 1) * ((c + r) / (a + r)).log()).sum(-1)

    def inverse(self, raw: Tensor, z: Tensor) -> Tensor:
        for origin, a, c in reversed(list(zip(*self._constrained(raw)))):
            image = torch.linalg.vector_norm(z - origin, dim=-1, keepdim=True)
            # The positive root of r^2 + (c - image) r - a image, in the form that does not cancel.
            larger = ((c - image).abs() + ((c - image).square() + 4 * a * image).sqrt()) / 2
            r = larger.where(image > c, a * image / larger)
            z = origin + (z - origin) * (a + r) / (c + r)
        return z


class Flow(nn.Module):
    """An invertible map of points [S, D]: the family's layers, then a shift and a scale for each coordinate."""

    def __init__(self, family: FlowFamily, like: Tensor) -> None:
        super().__init__()
        self.family, self.raw = family, nn.Parameter(family.identity(like))
        self.moves = nn.Parameter(like.new_zeros(2, len(like)))

    def forward(self, z: Tensor, reach: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """The image of z, and the log determinant there [S]."""
        (z, log_det), (scale, log_scale) = self.family.forward(self.raw, z), scale_of(self.moves[1])
        return torch.addcmul(self.moves[0] * reach, z, scale), log_det + log_scale.sum()

    def inverse(self, z: Tensor, reach: Tensor | float = 1.0) -> Tensor:
        return self.family.inverse(self.raw, (z - self.moves[0] * reach) / scale_of(self.moves[1])[0])


class Base(ABC):
    """A distribution over points, for a flow to start from."""

    @abstractmethod
    def sample(self, count: int) -> Tensor: ...

    @abstractmethod
    def log_prob(self, points: Tensor) -> Tensor: ...


class FlowApproximation(Approximation):
    """The flow acts inside the frame, on a standard normal or on the draws of `base`.

    Its last shift and scale make that a learned diagonal base, in a form that needs no step size of its own.
    """

    def __init__(self, frame: Whitening, flow: Flow, base: Base | None = None) -> None:
        super().__init__()
        self.frame, self.flow, self.base = frame, flow, base

    def draw(self, count: int, paired: bool = False) -> Draw:
        if self.base is None:
            start = self.frame.noise(count, paired)
            log_q = self.frame.log_normal(start)
        else:
            points = self.base.sample(count)
            start, log_q = self.frame.inverse(points), self.base.log_prob(points)
        end, log_det = self.flow(start, self.frame.reach)
        return Draw(self.frame(end), log_q - log_det)

    def log_probs(self, points: Tensor) -> Tensor:
        start = self.flow.inverse(self.frame.inverse(points), self.frame.reach)
        log_q = self.frame.log_normal(start) if self.base is None else self.base.log_prob(self.frame(start))
        return (log_q - self.flow(start)[1])[:, None]
