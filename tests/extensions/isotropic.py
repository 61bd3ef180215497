import torch

from laplacebnn.curvature.jacobians.blocks import grouped_product
from laplacebnn.curvature.structures.base import Curvature, PosteriorPrecision, Structure


class Isotropic(Structure):
    """Keep one number of H, the mean of its diagonal."""

    name = "isotropic"

    def check_options(self, curvature_type, n_betas):
        super().check_options(curvature_type, n_betas)
        if n_betas > 1:
            raise ValueError("Isotropic takes one beta.")

    def compute(self, operator, model):
        def term(jacobian):
            return [jacobian.matrix().square().sum()]

        statistics, trace = operator.sum(model, term, row_numel=operator.n_directions * model.dim)
        return statistics, IsotropicCurvature(operator.jacobians, trace / model.dim)


class IsotropicCurvature(Curvature):
    """H = level I."""

    description = "isotropic"

    def __init__(self, jacobians, level):
        self.jacobians = jacobians
        self.level = level

    def factor(self, prior_precision, betas):
        return IsotropicPrecision(prior_precision, betas * self.level)

    def eigenvalues(self, betas):
        return (betas * self.level).expand(self.jacobians.network.size)

    def matvec(self, vectors, betas):
        return betas * self.level * vectors

    def __add__(self, other):
        return IsotropicCurvature(self.jacobians, self.level + other.level)


class IsotropicPrecision(PosteriorPrecision):
    """A = diag(alpha + eigenvalue)."""

    def __init__(self, alpha, eigenvalue):
        self.alpha = alpha
        self.eigenvalue = eigenvalue
        self.numel_per_output = 2 * len(alpha)

    def log_det_ratio(self):
        return (self.eigenvalue / self.alpha).log1p().sum()

    def variances(self):
        return 1 / (self.alpha + self.eigenvalue)

    def gamma(self):
        by_weight = self.eigenvalue * self.variances()
        return by_weight, by_weight.sum().reshape(1)

    def solve(self, vectors):
        return vectors * self.variances()

    def sample(self, count):
        return torch.randn_like(self.alpha.expand(count, -1)) * self.variances().sqrt()

    def output_covariance(self, jacobian, block_size):
        scaled = jacobian.matrix() * self.variances()[jacobian.order].sqrt()
        return grouped_product(scaled, scaled, block_size)
