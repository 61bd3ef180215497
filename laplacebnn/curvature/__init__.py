"""The Hessian of the error in the weights: what approximates it, how it is computed, and what is kept of it."""
