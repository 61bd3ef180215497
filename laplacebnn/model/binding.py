"""What a model learns from the first rows of its data."""

import torch

from laplacebnn.data.graphs import Graph
from laplacebnn.data.inputs import Inputs, map_inputs
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.model.model import Model
from laplacebnn.networks.last_layer import last_registered_layer, last_run_layers


def for_inputs(model: Model, x: Inputs, columns: tuple[str, ...] | None) -> Model:
    """Return the model with what the training inputs show: that they are a graph, or how its function is called."""
    return model.changed(function=model.function.for_inputs(model.weights, x, columns))


def with_last_layer_confirmed(model: Model, example_inputs: Inputs) -> Model:
    """Run the network to see which layer is last, and return the model with "last_layer" meaning that one."""
    if model.guess is None:
        return model
    unrestricted = for_inputs(model.guess.unrestricted, example_inputs, model.columns)
    guessed = last_registered_layer(unrestricted.function)
    found = last_run_layers(unrestricted.function, example_inputs)
    if set(found) == set(guessed):
        return model.changed(guess=None)
    if not model.guess.can_correct:
        raise ValueError(f"The last layer turns out to be {', '.join(found)}. Restrict the model to those names.")

    # Carry over whatever the user has changed since the guess.
    as_guessed = unrestricted.with_free(guessed)
    corrected = unrestricted.with_free(found).changed(likelihood=model.likelihood)
    same_mean = torch.equal(model.weight_prior.offset(model.weights), as_guessed.weight_prior.offset(model.weights))
    if not same_mean or model.prior.groups != as_guessed.prior.groups:
        return corrected.replace(prior=model.prior)
    if model.prior.alpha != as_guessed.prior.alpha:
        return corrected.replace(alpha=model.prior.alpha)
    return corrected


def bound(model: Model, likelihood: Likelihood, columns: tuple[str, ...] | None, x: Inputs) -> Model:
    """Return the model with the likelihood, column names and input shapes that its data showed."""
    return model.changed(
        likelihood=likelihood,
        function=model.function.with_classes_last(likelihood.class_dim or -1),
        columns=columns or model.columns,
        example=None if isinstance(x, Graph) else map_inputs(lambda tensor: tensor.new_empty(0, *tensor.shape[1:]), x),
    )
