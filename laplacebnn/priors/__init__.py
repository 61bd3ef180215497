"""The prior over the weights: Gaussian groups, named priors, and their product."""
