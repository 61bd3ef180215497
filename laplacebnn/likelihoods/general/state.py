"""The entries of a saved state that describe a likelihood. A file has only the name of a user's own."""

from laplacebnn.core.saving.serialize import PickleOnly, State, UserCode, is_option, user_object
from laplacebnn.likelihoods.base import Likelihood


def likelihood_state(likelihood: Likelihood) -> State:
    values = likelihood.hyperparameters()
    beta = values.pop("beta") if likelihood.has_beta else None
    if is_option(likelihood):
        return {"likelihood": likelihood, "beta": beta}
    own = PickleOnly({"likelihood": likelihood})
    return {"likelihood": type(likelihood).__name__, "beta": beta, "parameters": values, "own": own}


def restore_likelihood(state: State, user_code: UserCode) -> Likelihood:
    if isinstance(state["likelihood"], Likelihood):
        return state["likelihood"]
    name = state["likelihood"]
    likelihood = user_object(state.get("own", {}), user_code, "likelihood", f"a {name}")
    if type(likelihood).__name__ != name:
        raise ValueError(f"likelihood= is a {type(likelihood).__name__}, but the model was fitted with a {name}.")
    if parameters := state.get("parameters"):
        if set(parameters) != set(likelihood.tuned_parameters):
            raise ValueError(f"likelihood= must have the tuned_parameters that were saved, {tuple(parameters)}.")
        likelihood = likelihood.with_hyperparameters(parameters)
    return likelihood.with_hyperparameters({"beta": state["beta"]}) if likelihood.has_beta else likelihood
