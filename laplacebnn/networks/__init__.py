"""A module or a formula as a function of one flat vector of weights."""
