import torch

import laplacebnn as lb


class Gamma(lb.Likelihood):
    """Positive targets whose spread grows with their mean. The network outputs the logarithm of the mean."""

    def __init__(self, shape):
        self.shape = shape

    def distribution(self, output):
        return torch.distributions.Gamma(self.shape, self.shape * (-output).exp())
