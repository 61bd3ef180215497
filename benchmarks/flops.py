"""The time that some work would take if its arithmetic ran as fast as one large matrix product."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.measuring import time_in_turn

aten = torch.ops.aten
FACTORISATIONS = {
    aten._linalg_eigh: lambda a, uplo="L", vectors=True, **_: a.numel() * a.shape[-1] * (10 if vectors else 4) / 3,
    aten.linalg_cholesky_ex: lambda a, **_: a.numel() * a.shape[-1] / 3,
    aten.cholesky_inverse: lambda a, *_: a.numel() * a.shape[-1] * 2 / 3,
    aten.linalg_solve_triangular: lambda a, b, **_: a.shape[-1] * b.numel(),
}


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.flops = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, function.overloadpacket
        result = function(*args, **kwargs)
        if packet in FACTORISATIONS:
            flops = FACTORISATIONS[packet](*args, **kwargs)
        elif packet in flop_registry:
            flops = flop_registry[packet](*args, **{k: v for k, v in kwargs.items() if k != "out"}, out_val=result)
        else:
            return result
        self.flops[args[0].dtype] = self.flops.get(args[0].dtype, 0) + flops
        return result


def _rate(dtype):
    matrix = torch.randn(1024, 1024, dtype=dtype)
    [product] = time_in_turn({"product": matrix.mm}, [matrix], repeats=3)["product"]
    return 2 * 1024**3 / product.seconds


def flop_limit(function, *arguments):
    """In seconds, counting products, convolutions and factorisations."""
    with _Counter() as counter:
        function(*arguments)
    return sum(flops / _rate(dtype) for dtype, flops in counter.flops.items())
