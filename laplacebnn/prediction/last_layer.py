"""The linearised outputs of a posterior over a last layer alone, in as few operations as they allow.

A prediction of a few rows and an exported module both spend their time on the number of operations. So all that does
not depend on the rows is prepared once, and `torch.fx` can trace the rest.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from laplacebnn.core.checks import differ
from laplacebnn.core.torch_compat import in_place_count
from laplacebnn.curvature.heads import HeadCovariance
from laplacebnn.curvature.jacobians.layers import Linear
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.inputs import Inputs, count_rows, take_rows
from laplacebnn.likelihoods.bernoulli import Bernoulli
from laplacebnn.likelihoods.categorical import MOST_PAIRED_CLASSES, Categorical
from laplacebnn.likelihoods.gaussian import Gaussian
from laplacebnn.likelihoods.general.calibration import Calibration, Noise, as_columns
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.networks.network import Network
from laplacebnn.prediction.predictive import Chunk, Predictive
from laplacebnn.prediction.route import LARGEST_COVARIANCE_BLOCK


class HeadPass:
    """Runs a network at its weights, for its output and the input of its last layer, `head`."""

    def __init__(self, network: Network, weights: Tensor, head: nn.Linear) -> None:
        self._network = network
        self._pieces = list(network.split(weights))
        self._head = head
        self._takes_one_row: bool | None = None

    def __call__(self, x: Inputs) -> tuple[Tensor, Tensor] | None:
        """Return the head's input [n, I] and the output [n, C], or None unless that is the head's own on these rows.

        It is checked on every call, since a module may choose its path by its input.
        """
        if count_rows(x) > 1 or self._takes_one_row:
            return self._run(x)
        doubled = self._run(take_rows(x, [0, 0]))
        if doubled is None:
            return None
        if self._takes_one_row is None:
            self._takes_one_row = self._agrees_on_one_row(x, doubled[1][:1])
        return self._run(x) if self._takes_one_row else (doubled[0][:1], doubled[1][:1])

    def _agrees_on_one_row(self, x: Inputs, expected: Tensor) -> bool:
        """A `.squeeze()` in the module would drop the axis of a single row."""
        try:
            found = self._run(x)
        except Exception:  # the module may then fail in any way
            return False
        return found is not None and not differ(expected, found[1])

    def _run(self, x: Inputs) -> tuple[Tensor, Tensor] | None:
        calls = []

        def record(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
            calls.append((args[0].clone() if args else None, output, in_place_count(output)))

        with self._network.use_weights(self._pieces), self._head.register_forward_hook(record, prepend=True):
            output = self._network.run_raw(x)
        if len(calls) != 1:
            return None
        [(a, own, changes)] = calls
        is_own = output is own or _is_squeezed(output, own)
        if a is None or not is_own or in_place_count(own) != changes or a.shape[:-1] != (count_rows(x),):
            return None
        return a, own


def _is_squeezed(view: Tensor, own: Tensor) -> bool:
    """Return whether a tensor is `own` [n, C], but for the axis of a single output."""
    return view.data_ptr() == own.data_ptr() and view.is_contiguous() and own.shape in (view.shape, (*view.shape, 1))


class _NoiseProfile:
    """`Noise.profile`, with the pieces of all its terms side by side. Each rises from 0 to 1 between two knots."""

    def __init__(self, noise: Noise, like: Tensor) -> None:
        outputs = len(noise.levels)
        pieces = []
        start = [0.0] * outputs
        for term in noise.terms:
            start[term.output] += term.values[0]
            # The outputs come first among the columns, and then the inputs.
            column = term.output if term.column is None else outputs + term.column
            for low, high, before, after in zip(term.knots, term.knots[1:], term.values, term.values[1:]):
                rises = [(after - before) * (output == term.output) for output in range(outputs)]
                pieces.append((column, low, high - low, rises))
        columns, lows, widths, all_rises = zip(*pieces)
        self._reads_inputs = max(columns) >= outputs
        self._columns = like.new_tensor(columns, dtype=torch.int64)
        self._lows = like.new_tensor(lows)
        self._widths = like.new_tensor(widths)
        self._rises = like.new_tensor(all_rises).T.contiguous()
        self._start = like.new_tensor(start)

    def __call__(self, x: Tensor, output: Tensor) -> Tensor:
        table = torch.cat([output, x], -1) if self._reads_inputs else output
        passed = (table.index_select(-1, self._columns) - self._lows) / self._widths
        return linear(passed.clamp(0.0, 1.0), self._rises, self._start).exp()


class LastLayer:
    """The predictive of a network whose only free weights are its last layer's. `of` makes one.

    Its methods take the table of inputs x [n, D] if it `reads_inputs`, the head's input a [n, I] and the output [n, C],
    all in its `dtype`.

    Attributes
    ----------
    head : Linear
    run : HeadPass
    """

    def __init__(
        self, quadratic: LocalQuadratic, head: Linear, covariance: HeadCovariance, calibration: Calibration
    ) -> None:
        model = quadratic.model
        like = model.weights.new_empty(0, dtype=covariance.dtype)
        noise = calibration.noise
        widening = calibration.widening
        self.head = head
        self.run = HeadPass(quadratic.curvature.jacobians.network, model.weights, head.module)
        self.dtype = covariance.dtype
        self.likelihood = model.likelihood
        self._covariance = covariance
        self._calibration = calibration
        self._noise = like.new_tensor(noise.levels) if noise else (1 / model.betas).to(like) * model.likelihood.has_beta
        self._profile = _NoiseProfile(noise, like) if noise and noise.terms else None
        self._range = None if widening is None else (like.new_tensor(widening.low), like.new_tensor(widening.high))
        self._squared_slopes = None if widening is None else like.new_tensor(widening.slopes).T.square().contiguous()
        reads_a_column = noise is not None and any(term.column is not None for term in noise.terms)
        self.reads_inputs = widening is not None or reads_a_column
        # All that is linear in squares is one layer, from the head's coordinates and the excess beyond the range.
        weight, bias = covariance.of_squares
        weight = calibration.epistemic * weight
        bias = weight.new_zeros(len(weight)) if bias is None else calibration.epistemic * bias
        self._of_weights = (weight, bias)
        weight = weight if self._squared_slopes is None else torch.cat([weight, self._squared_slopes], 1)
        self._of_outputs = (weight, bias)
        self._of_targets = (calibration.variance_factor * weight, calibration.variance_factor * (bias + self._noise))
        self._is_joint = type(self.likelihood) is not Bernoulli and 1 < len(head.indices[0]) <= LARGEST_COVARIANCE_BLOCK

    @classmethod
    def of(cls, quadratic: LocalQuadratic, calibration: Calibration, dtype: torch.dtype) -> "LastLayer | None":
        """Return it for Gaussian noise or classes, if the free weights are one `nn.Linear`'s and not too many."""
        jacobians = quadratic.curvature.jacobians
        likelihood = quadratic.model.likelihood
        if len(jacobians.layers) != 1 or jacobians.other_parameters or jacobians.network.rows_interact:
            return None
        (head,) = jacobians.layers
        if type(head) is not Linear or head.has_own_forward or not head.has_kronecker_factors or head.weight is None:
            return None
        # A single free layer may be an earlier one, of another width.
        widths = {len(quadratic.model.betas)} - {1}
        widths |= set() if calibration.noise is None else {len(calibration.noise.levels)}
        widths |= set() if calibration.widening is None else {len(calibration.widening.slopes[0])}
        if widths - {len(head.indices[0])}:
            return None
        has_few_classes = type(likelihood) is Categorical and len(head.indices[0]) <= MOST_PAIRED_CLASSES
        if not (has_few_classes or type(likelihood) in (Gaussian, Bernoulli)):
            return None
        covariance = quadratic.precision.head_covariance(head.indices[0], head.bias is not None, dtype)
        return None if covariance is None else cls(quadratic, head, covariance, calibration)

    def predictive(self, x: Any) -> Predictive | None:
        """Return the predictive of one batch, or None if the head does not give the output on these rows.

        What is asked most is computed at once, and the mixture only if anything else is.
        """
        with torch.no_grad():
            found = self.run(x)
            if found is None or (self.likelihood.is_classification and found[1].shape[1] > LARGEST_COVARIANCE_BLOCK):
                return None
            a, output = found
            arguments = (as_columns(x).clone() if self.reads_inputs else None, a.double(), output.double())
            answer = self.probs(*arguments) if self.likelihood.is_classification else self.std(*arguments)
        if not math.isfinite(torch.add(answer, output).sum()):
            return None  # the general path says why
        chunk = Chunk(output.shape[0], partial(self._mixture, *arguments))
        predictive = Predictive(self.likelihood, [chunk], output[:1], False)
        answer = answer.to(output.dtype)
        known = {"probs": answer} if self.likelihood.is_classification else {"mean": output.clone(), "std": answer}
        vars(predictive).update(known)
        return predictive

    def _mixture(self, x: Any, a: Tensor, output: Tensor) -> OutputMixture:
        profile = None if self._profile is None else self._profile(x, output)
        z = self._covariance.coordinates(a)
        if self._is_joint:
            blocks = self._whole_covariance(x, z, profile)[:, None]
        else:
            blocks = self._variances(x, z, profile)[..., None, None]
        mixture = mixture_of(self.likelihood, output[None], blocks[None], self._calibration.of_targets)
        if self._calibration.noise is not None:
            mixture.betas = 1 / (self._noise if profile is None else profile * self._noise)[None]
        return mixture

    def std(self, x: Any, a: Tensor, output: Tensor) -> Tensor:
        """Return the standard deviation [n, C] of the targets, under Gaussian noise."""
        z = self._covariance.coordinates(a)
        if self._profile is None:
            return linear(self._squares(x, z), *self._of_targets).sqrt()
        profile = self._profile(x, output)
        variances = self._variances(x, z, profile).addcmul(profile, self._noise)
        return _times(variances, self._calibration.variance_factor).sqrt()

    def probs(self, x: Any, a: Tensor, output: Tensor) -> Tensor:
        """Return the moderated probabilities [n, C], as `BernoulliMixture` and `pairwise_log_probs` do."""
        z = self._covariance.coordinates(a)
        variances = self._variances(x, z, None)
        logits = output * (self._calibration.temperature * (8 / math.pi) ** 0.5)
        if type(self.likelihood) is Bernoulli:
            return (logits * (variances + 8 / math.pi).rsqrt()).sigmoid()
        # The variance of each difference of two logits. That of a logit with itself does not matter.
        of_pairs = variances.unsqueeze(-1) + (variances + 8 / math.pi).unsqueeze(-2)
        if self._is_joint:
            of_pairs = of_pairs.add(self._covariance.covariance(z), alpha=-2 * self._calibration.epistemic)
        differences = (logits.unsqueeze(-2) - logits.unsqueeze(-1)) * of_pairs.clamp(min=8 / math.pi).rsqrt()
        # The likeliest class has no positive difference, so its sum is at most C. Beside it, a sum may overflow.
        odds = differences.exp().sum(-1).reciprocal()
        return odds / odds.sum(-1, keepdim=True)

    def _squares(self, x: Any, z: Tensor) -> Tensor:
        terms = z if self._range is None else torch.cat([z, x - x.clamp(*self._range)], -1)
        return terms * terms

    def _variances(self, x: Any, z: Tensor, profile: Tensor | None) -> Tensor:
        """Return the calibrated variances [n, C] of the outputs, as `Calibration.at` has them."""
        if profile is None:
            return linear(self._squares(x, z), *self._of_outputs)
        variances = linear(z * z, *self._of_weights) * profile.clamp(min=1.0)
        return variances if self._range is None else variances + self._beyond_range(x)

    def _whole_covariance(self, x: Any, z: Tensor, profile: Tensor | None) -> Tensor:
        covariance = _times(self._covariance.covariance(z), self._calibration.epistemic)
        if profile is not None:
            growth = profile.clamp(min=1.0).sqrt()
            covariance = covariance * growth.unsqueeze(-1) * growth.unsqueeze(-2)
        return covariance if self._range is None else covariance + self._beyond_range(x).diag_embed()

    def _beyond_range(self, x: Tensor) -> Tensor:
        assert self._range is not None and self._squared_slopes is not None
        excess = x - x.clamp(*self._range)
        return linear(excess * excess, self._squared_slopes)


def _times(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values * factor
