"""A Laplace posterior as a BoTorch model."""

import inspect
import io
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, collect_warnings, warn
from laplacebnn.core.memory import check_memory
from laplacebnn.core.saving.serialize import is_option
from laplacebnn.data.inputs import as_tensor, check_finite
from laplacebnn.data.targets import Targets
from laplacebnn.fitting import fit
from laplacebnn.laplace.method import Laplace
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.model.model import Model
from laplacebnn.networks.wide import wide
from laplacebnn.prediction.joint import GroupedOutputs
from laplacebnn.storage import load, save

try:
    from botorch.models.model import Model as BoTorchModel
    from botorch.posteriors import GPyTorchPosterior
    from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
    from linear_operator import to_linear_operator
except ImportError as error:
    raise ImportError("Surrogate needs BoTorch. Install it with: pip install botorch") from error


class _Part(NamedTuple):
    """A posterior whose outputs, times `scale` plus `shift`, are some of the surrogate's."""

    posterior: LaplacePosterior
    outputs: GroupedOutputs
    shift: float
    scale: float

    @classmethod
    def of(cls, posterior: LaplacePosterior, shift: float = 0.0, scale: float = 1.0) -> "_Part":
        return cls(posterior, GroupedOutputs(posterior.quadratic, posterior.calibration), shift, scale)


class Surrogate(BoTorchModel):
    """A fitted BoTorch model: a `wide` network for each output, with its length scales learned by the evidence.

    It needs no transforms, and no `fit_gpytorch_mll`. It has no fantasies, and so no knowledge gradient.
    Its `state_dict` is the whole fit, and replaces that of the surrogate which loads it.

    Parameters
    ----------
    train_X : [n, d]
        In any units.
    train_Y : [n, m] or [n]
    train_Yvar : like train_Y, optional
        The known variance of each target's noise. By default the evidence chooses one level for each output.

    Attributes
    ----------
    parts : list
        Each posterior, with the shift and the scale of its outputs.
    posteriors : list
        The Laplace posteriors. Unless they came through `from_posterior`, they predict standardised targets.

    Examples
    --------
    >>> x = torch.linspace(0, 1, 8, dtype=torch.float64)[:, None]
    >>> surrogate = lb.Surrogate(x, torch.sin(3 * x))
    >>> surrogate.posterior(x[:3]).mean.shape
    torch.Size([3, 1])
    """

    def __init__(self, train_X: Any, train_Y: Any, train_Yvar: Any = None) -> None:
        super().__init__()
        x = _as_table(train_X, "train_X")
        y = _as_table(train_Y, "train_Y").to(x.device)
        variances = None if train_Yvar is None else _as_table(train_Yvar, "train_Yvar").to(x.device)
        if len(x) != len(y) or (variances is not None and (variances.shape != y.shape or (variances < 0).any())):
            raise ValueError(
                f"train_X has {len(x)} rows and train_Y has shape {tuple(y.shape)}. They need the same rows, and "
                "train_Yvar needs a variance of 0 or more for each entry of train_Y."
            )
        self.parts = [_fitted(x, y[:, i], None if variances is None else variances[:, i]) for i in range(y.shape[1])]

    @classmethod
    def from_posterior(cls, posterior: LaplacePosterior) -> Self:
        """Wrap a Laplace posterior. The surrogate's outputs are the linearised network's.

        Parameters
        ----------
        posterior : the result of a Laplace fit
            Its inputs must be one table [n, d].

        Returns
        -------
        Surrogate
        """
        if not isinstance(posterior, LaplacePosterior):
            raise TypeError(f"from_posterior needs the result of a Laplace fit, not a {type(posterior).__name__}.")
        posterior.require_independent_rows("A surrogate")
        surrogate = cls.__new__(cls)
        BoTorchModel.__init__(surrogate)
        surrogate.parts = [_Part.of(posterior)]
        return surrogate

    def __getstate__(self) -> dict[str, Any]:
        # The outputs are left out, since they hold the curvature as it is in memory, and the dual form shows the rows.
        state = dict(super().__getstate__())
        state["fits"] = [(part.posterior, part.shift, part.scale) for part in state.pop("parts")]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if fits := state.pop("fits", None):
            state["parts"] = [_Part.of(*own) for own in fits]
        # A pickle of release 7220559 has another name for the parts, and outputs made of its internal objects.
        if old := state.pop("_parts", None):
            state["parts"] = [part._replace(outputs=GroupedOutputs(part.posterior.quadratic)) for part in old]
        super().__setstate__(state)

    def get_extra_state(self) -> Tensor:
        """Return the whole fit for `state_dict`, as one tensor of bytes."""
        parts = [(_as_bytes(part.posterior), part.shift, part.scale) for part in self.parts]
        buffer = io.BytesIO()
        torch.save(parts, buffer)
        return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Take the fit that `get_extra_state` gave, which must be of the same kind of network."""
        parts = torch.load(io.BytesIO(state.cpu().numpy().tobytes()), weights_only=True)
        like = self.parts[0].posterior.model
        self.parts = [_Part.of(_from_bytes(data, like), shift, scale) for data, shift, scale in parts]

    @property
    def posteriors(self) -> list[LaplacePosterior]:
        return [part.posterior for part in self.parts]

    @property
    def num_outputs(self) -> int:
        return sum(part.outputs.n_outputs for part in self.parts)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: Sequence[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """Return the Gaussian N(y(X, w_MAP), J A^-1 J') over the outputs, joint over each batch's q points.

        Parameters
        ----------
        X : Tensor [..., q, d]
            The result can be differentiated by it.
        output_indices : sequence of int, optional
            The outputs to keep.
        observation_noise : bool or Tensor
            Add the fitted noise's variance, or these variances, which broadcast to [..., q, m].
        posterior_transform : optional
            A BoTorch transform to apply to the result. It gets X, and a covariance that is not interleaved.

        Returns
        -------
        botorch.posteriors.GPyTorchPosterior
            Its mean is [..., q, m], and its covariance is interleaved: point by point. They have X's dtype, or float64.
        """
        columns = self.parts[0].outputs.n_inputs
        if X.ndim < 2 or X.shape[-1] != columns:
            raise ValueError(f"X must have shape (..., q, {columns}), with the fit's columns, not {tuple(X.shape)}.")
        self._check_memory(X.shape[:-2].numel(), X.shape[-2])
        mean, covariance = self._moments(X.reshape(-1, *X.shape[-2:]))
        noise = self._noise(X, mean.reshape(*X.shape[:-1], -1)) if observation_noise is True else observation_noise
        if output_indices is not None:
            chosen = list(output_indices)
            mean = mean[..., chosen]
            covariance = covariance[:, :, chosen][..., chosen]
            if isinstance(noise, Tensor) and noise.shape[-1:] == (self.num_outputs,):
                noise = noise[..., chosen]
        mean = mean.reshape(*X.shape[:-1], -1)
        size = mean.shape[-2:].numel()
        covariance = covariance.reshape(*X.shape[:-2], size, size)
        if isinstance(noise, Tensor):
            covariance = covariance + noise.to(mean).expand_as(mean).flatten(-2).diag_embed()
        if not X.is_floating_point():
            X = X.double()
        # Some of BoTorch's transforms refuse the interleaved layout.
        result = _as_posterior(mean.to(X), covariance.to(X), interleaved=posterior_transform is None)
        return result if posterior_transform is None else _transformed(posterior_transform, result, X)

    def _check_memory(self, groups: int, points: int) -> None:
        """Refuse more than memory holds: about six copies of all the covariances, and two of one group's Jacobian."""
        size = points * self.num_outputs
        jacobian = points * max(part.outputs.n_outputs * part.posterior.model.dim for part in self.parts)
        check_memory(
            8 * (6 * groups * size**2 + (points > 1) * 2 * jacobian),
            self.parts[0].posterior.model.device,
            f"The joint posterior of {groups:,} batch(es) of q={points:,} points",
            "Pass fewer. If each point's own variance is enough, pass X.unsqueeze(-2).",
        )

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean [B, q, m] and the covariance [B, q, m, q, m] at x [B, q, d]."""
        results = [part.outputs(x) for part in self.parts]
        mean = torch.cat([part.shift + part.scale * own for part, (own, _) in zip(self.parts, results)], 2)
        covariances = [part.scale**2 * own for part, (_, own) in zip(self.parts, results)]
        if len(covariances) == 1:
            return mean, covariances[0]
        # Each part then has one output, and they are independent.
        by_output = torch.stack([own[:, :, 0, :, 0] for own in covariances], -1)
        return mean, by_output.diag_embed(dim1=2, dim2=4)

    def _noise(self, x: Tensor, mean: Tensor) -> Tensor:
        """Return the variance [m] or [..., m] of a new observation's noise, at x [..., d] with this mean [..., m]."""
        calibration = self.parts[0].posterior.calibration
        if calibration.noise is not None:  # only a posterior that was wrapped has one, and it is the only part
            return calibration.noise.variances(x.to(mean), mean)
        variances = []
        for part in self.parts:
            model = part.posterior.model
            if not isinstance(model.likelihood, Gaussian):
                raise ValueError(f"observation_noise needs Gaussian noise, not {type(model.likelihood).__name__}.")
            scatter = model.likelihood.has_beta / model.betas
            variance = scatter + (part.posterior.info.typical_sigma or 0) ** 2
            variances.append(part.scale**2 * variance.expand(part.outputs.n_outputs))
        return torch.cat(variances)


def _as_table(values: Any, name: str) -> Tensor:
    table = as_tensor(values, name).detach().double()
    if table.ndim > 2:
        raise ValueError(f"{name} has shape {tuple(table.shape)}. A Surrogate takes one table, not a batch of them.")
    check_finite(table, name)
    return table.reshape(len(table), -1)


def _fitted(x: Tensor, y: Tensor, variances: Tensor | None) -> _Part:
    shift = float(y.mean())
    scale = float(y.std(correction=0)) if (y != y[0]).any() else abs(shift) or 1.0
    targets: Any = (y - shift) / scale
    if variances is not None:
        # Without a floor on the noise, repeated points could not be fitted.
        targets = Targets(targets, sigma=(variances.sqrt() / scale).clamp(min=3e-4))
    model = Model(wide(x.shape[1], 1).to(x.device), Gaussian() if variances is None else Gaussian(math.inf))
    # Repeats, a constant target and no noise at all are usual in a search, so only a failure to converge is passed on.
    with collect_warnings() as collected:
        posterior = fit(model, (x, targets), Laplace(calibrate=False), progress=False)
    for message, category in collected:
        if category is ConvergenceWarning:
            warn(message, category)
    return _Part.of(posterior, shift, scale)


def _as_bytes(posterior: LaplacePosterior) -> Tensor:
    """Return the file that `save` writes, as a tensor. It holds no code, so `torch.load` takes it as weights."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "posterior.safetensors")
        save(posterior, path)
        return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)


def _from_bytes(data: Tensor, like: Model) -> LaplacePosterior:
    """Undo `_as_bytes`, with the user's own code, and the device, that `like` has."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "posterior.safetensors")
        path.write_bytes(data.cpu().numpy().tobytes())
        return load(path, net=like.network, likelihood=None if is_option(like.likelihood) else like.likelihood)


def _as_posterior(mean: Tensor, covariance: Tensor, interleaved: bool) -> GPyTorchPosterior:
    """Return the Gaussian with the mean [..., q, m] and the covariance [..., q m, q m], given point by point.

    Unless it is to stay `interleaved`, the covariance is reordered output by output.
    """
    points, outputs = mean.shape[-2:]
    if outputs == 1:
        return GPyTorchPosterior(MultivariateNormal(mean[..., 0], to_linear_operator(covariance)))
    if not interleaved:
        order = torch.arange(points * outputs, device=mean.device).view(points, outputs).T.flatten()
        covariance = covariance[..., order[:, None], order]
    return GPyTorchPosterior(MultitaskMultivariateNormal(mean, to_linear_operator(covariance), interleaved=interleaved))


def _transformed(transform: Any, posterior: GPyTorchPosterior, x: Tensor) -> Any:
    """Apply a posterior transform. One written for an earlier BoTorch takes no X."""
    arguments = inspect.signature(getattr(transform, "forward", transform)).parameters
    takes_x = "X" in arguments or any(argument.kind == argument.VAR_KEYWORD for argument in arguments.values())
    return transform(posterior, X=x) if takes_x else transform(posterior)
