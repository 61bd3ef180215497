"""The Jacobian of a network's outputs with respect to its weights.

The curvature needs B'J and not J itself, where BB' is the likelihood's Hessian in one row's outputs. So each row
comes with K *directions* in its C outputs, the columns of B, and the Jacobian holds the gradient of the outputs
along each direction. With B = I it is the ordinary Jacobian.

Shapes use these letters:

n   rows                      P     all free weights
C   outputs of one row        p     the free weights of some parameters
K   directions of one row     O, I  outputs and inputs of a layer
S   vectors in a product      T     positions (tokens or pixels) at which a layer is applied to one row

`provider` is the entry point. It takes the fast path of `recording` and `layers` where it can, and the general path
of `autograd` elsewhere. `blocks` holds the result.
"""
