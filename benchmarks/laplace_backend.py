"""The faster half of each of laplace-torch's two backends."""

from laplace.curvature import AsdlGGN


class AsdlWithFuncJacobians(AsdlGGN):
    """ASDL's curvature, with the `torch.func` Jacobians of the default backend, which are faster for many outputs."""

    def jacobians(self, x, enable_backprop=False):
        return self.functorch_jacobians(x, enable_backprop=enable_backprop)
