"""The checks on a language model's labels, which are never passed to the network.

A causal model is often given its own tokens as labels, and shifts them inside its loss. A likelihood scores each label
against the logits at the same position, so here the labels must come shifted. An encoder-decoder makes its decoder's
inputs from the labels, so here those must come among the inputs.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from laplacebnn.core.checks import differ
from laplacebnn.core.errors import warn
from laplacebnn.data.batch import Batch
from laplacebnn.data.inputs import Inputs, tensors_of
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.categorical import Categorical
from laplacebnn.networks.inspection.tracing import InputCast, example_rows
from laplacebnn.networks.network import Network, output_tensor

_DECODER_INPUTS = {"decoder_input_ids", "decoder_inputs_embeds"}
_DECODER_REMEDY = (
    'Add them to each batch: batch["decoder_input_ids"] = network.prepare_decoder_input_ids_from_labels(labels), '
    "which is the labels shifted right. DataCollatorForSeq2Seq does that if it is given the model."
)


@torch.no_grad()
def check_labels_unread(network: Network, weights: Tensor, likelihood: Likelihood, batch: Batch) -> None:
    """Refuse a network that gives other logits, or none, unless it is passed `labels=`. The batch is as it was read."""
    y = batch.y.values
    has_tokens = isinstance(likelihood, Categorical) and y.ndim == 2 and not y.is_floating_point()
    if not has_tokens or not network.has_user_classes or network.rows_interact:
        return
    x = InputCast(network.dtype, network.device, (), False)(example_rows(batch.x))
    # They are reversed because a few rows' labels may equal their source, on which BART's decoder falls back.
    labels = tensors_of(example_rows(y))[0].flip(1).to(network.device, torch.int64)
    with network.use_weights(weights):
        taught = _token_logits(network, x, labels=labels)
        if taught is None or _same(taught, _token_logits(network, x)):
            return
        is_repeatable = _same(taught, _token_logits(network, x, labels=labels))
    if is_repeatable:  # `check_rows_independent` has the right message for a random network
        raise ValueError(
            "The network's logits depend on labels=, which it is never passed. An encoder-decoder makes its decoder's "
            f"inputs from them. {_DECODER_REMEDY}"
        )


def check_decoder_inputs(fitted_on: Any, x: Inputs) -> None:
    """Refuse inputs without the decoder's, if the fit had them. BART would feed its decoder the source instead."""

    def has_them(inputs: Any) -> bool:
        return isinstance(inputs, dict) and not _DECODER_INPUTS.isdisjoint(inputs)

    if has_them(fitted_on) and not has_them(x) and not isinstance(x, tuple):
        raise ValueError(f"The model was fitted with its decoder's inputs, and x lacks them. {_DECODER_REMEDY}")


def _token_logits(network: Network, x: Inputs, **keywords: Tensor) -> Tensor | None:
    """Return the module's output if it has three axes, as the logits of tokens do, or else None."""
    try:
        logits = output_tensor(network.call(x, **keywords))
    except Exception:  # a module may refuse a keyword, or the lack of one, in any way
        return None
    return logits.nan_to_num(0, 0, 0) if logits.ndim == 3 else None


def _same(logits: Tensor, others: Tensor | None) -> bool:
    return others is not None and logits.shape == others.shape and not differ(logits, others)


@torch.no_grad()
def check_labels_shifted(network: Network, weights: Tensor, likelihood: Likelihood, sample: Batch) -> None:
    """Refuse labels that repeat the input tokens, if the network's own loss would shift them.

    If it has no such loss, but plainly predicts the next token, warn. Anything else is taken for an autoencoder.
    """
    if not isinstance(likelihood, Categorical) or not _labels_repeat_inputs(sample, likelihood.ignore_index):
        return
    ignored = likelihood.ignore_index
    advice = (
        "The labels equal the input tokens, but the network predicts the next token, and each label is scored at its "
        f"own position. Shift them: labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value={ignored})."
    )
    labels = sample.y.values.long()
    with network.use_weights(weights):
        logits = network.run(sample.x)
        if _own_loss_shifts(network, sample.x, logits):
            raise ValueError(advice)
    next_loss = _cross_entropy(logits[:, :-1], labels[:, 1:], ignored)
    present_loss = _cross_entropy(logits, labels, ignored)
    # It must clearly beat a uniform guess, and its own loss on the present token by a nat.
    if next_loss < 0.75 * math.log(logits.shape[-1]) and next_loss < present_loss - 1:
        warn(advice)


def _labels_repeat_inputs(sample: Batch, ignored: int) -> bool:
    """Return whether the counted labels [n, T] equal some input at their own positions, and not at the next ones."""
    y = sample.y.values
    if y.ndim != 2:
        return False
    for tokens in tensors_of(sample.x):
        if tokens.shape == y.shape and ((y == tokens) | (y == ignored)).all():
            # On runs of one token, shifted labels look the same as unshifted ones.
            is_shifted = ((y[:, :-1] == tokens[:, 1:]) | (y[:, :-1] == ignored)).all()
            return not is_shifted
    return False


def _own_loss_shifts(network: Network, x: Inputs, logits: Tensor) -> bool:
    """Return whether the loss that the module computes from `labels=` scores each label by the logits before it.

    No logits come before the first label, so such a loss ignores it, whatever its reduction, smoothing or extra terms.
    """
    best = logits.argmax(-1)
    worst = logits.argmin(-1)
    loss = _own_loss(network, x, worst)
    if loss is None or loss != _own_loss(network, x, torch.cat([best[:, :1], worst[:, 1:]], 1)):
        return False
    # An autoencoder may leave out the first token too, without a shift.
    is_unshifted = math.isclose(loss, _cross_entropy(logits[:, 1:], worst[:, 1:], -1), rel_tol=1e-5)
    return not is_unshifted and _own_loss(network, x, best.roll(1, 1)) != loss


def _own_loss(network: Network, x: Inputs, labels: Tensor) -> float | None:
    """Return the loss that the module gives when it is passed `labels=`, or None if it gives none."""
    try:
        result = network.call(x, labels=labels)
    except Exception:  # a module may refuse the keyword in any way
        return None
    if isinstance(result, Mapping):
        candidates = [result.get("loss")]
    elif isinstance(result, tuple):
        candidates = list(result)
    else:
        candidates = [getattr(result, "loss", result)]
    return next((float(value) for value in candidates if isinstance(value, Tensor) and value.ndim == 0), None)


def _cross_entropy(logits: Tensor, labels: Tensor, ignored: int) -> float:
    return float(functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=ignored))
