"""An 8-50-1 tanh network in Pyro: as its tutorials write it, and tuned (one flat site, no validation, JIT, fused Adam).

Each method returns a function that takes so many iterations, and returns the steps in them.
"""

from contextlib import contextmanager

import pyro
import pyro.distributions as dist
import torch
from pyro import infer
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch import nn

from benchmarks.batches import endless_rows

SHAPES = {"w1": (8, 50), "b1": (1, 50), "w2": (50, 1), "b2": (1, 1)}
SIZES = [rows * columns for rows, columns in SHAPES.values()]


def _prior(*shape):
    return dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape))


class Network(PyroModule):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = PyroModule[nn.Linear](8, 50), PyroModule[nn.Linear](50, 1)
        for layer in (self.hidden, self.out):
            layer.weight, layer.bias = PyroSample(_prior(*layer.weight.shape)), PyroSample(_prior(*layer.bias.shape))

    def forward(self, x):
        return self.out(self.hidden(x).tanh())[:, 0]


def _output(parts, x):
    """Broadcasts over particles, which `nn.Linear` cannot."""
    lead = (-1,) if parts[0].numel() > SIZES[0] else ()
    w1, b1, w2, b2 = (part.reshape(*lead, *shape) for part, shape in zip(parts, SHAPES.values()))
    return ((x @ w1 + b1).tanh() @ w2 + b2)[..., 0]


def _by_tensor(x):
    return _output([pyro.sample(name, _prior(*shape)) for name, shape in SHAPES.items()], x)


def _flat(x):
    return _output(pyro.sample("w", _prior(sum(SIZES))).split(SIZES, -1), x)


class Regression(PyroModule):
    def __init__(self, network, x, y, beta):
        super().__init__()
        self.network, self.x, self.y, self.noise = network, x, y, beta**-0.5

    def forward(self, rows=None):
        x, y = (self.x, self.y) if rows is None else (self.x[rows], self.y[rows])
        mean = self.network(x)
        with pyro.plate("rows", len(self.y), subsample=rows):
            pyro.sample("y", dist.Normal(mean, self.noise), obs=y)


class Session:
    """One model's share of Pyro's global state, so that several models and our library can take turns."""

    def __init__(self, validate):
        self._validate = validate
        self._parameters = None
        pyro.set_rng_seed(0)

    @contextmanager
    def active(self):
        with pyro.validation_enabled(self._validate), pyro.get_param_store().scope(self._parameters) as parameters:
            self._parameters = parameters
            yield


def minibatch_run(session, step, n_rows, batch):
    """Return a function that calls `step` on so many batches of row indices."""
    batches = endless_rows(n_rows, batch)

    def run(steps):
        with session.active():
            for _ in range(steps):
                step(next(batches))
        return steps

    return run


def fused_step(elbo, model, guide, rate, example):
    """Return a step with one fused Adam for all the parameters. Pyro's `SVI` makes an optimiser for each tensor."""
    elbo.differentiable_loss(model, guide, example)  # creates the parameters
    adam = torch.optim.Adam(dict(pyro.get_param_store().named_parameters()).values(), rate, fused=True)

    def step(batch):
        adam.zero_grad()
        elbo.differentiable_loss(model, guide, batch).backward()
        adam.step()

    return step


def mean_field(x, y, beta, batch, tuned):
    session = Session(validate=not tuned)
    with session.active():
        model = Regression(_flat if tuned else Network(), x, y, beta)
        guide = AutoNormal(pyro.poutine.block(model, hide=["rows", "y"]))
        if tuned:
            step = fused_step(infer.JitTrace_ELBO(ignore_jit_warnings=True), model, guide, 0.01, torch.arange(batch))
        else:
            step = infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), infer.Trace_ELBO()).step
    return minibatch_run(session, step, len(y), batch)


def svgd(x, y, beta, batch, particles, tuned):
    """Pyro's SVGD has no JIT. Tuned, it takes one kernel for all the coordinates, as ours does."""
    session = Session(validate=not tuned)
    with session.active():
        model = Regression(_flat if tuned else _by_tensor, x, y, beta)
        adam = pyro.optim.Adam({"lr": 0.01, "fused": tuned})
        mode = "multivariate" if tuned else "univariate"
        stein = infer.SVGD(model, infer.RBFSteinKernel(), adam, particles, max_plate_nesting=1, mode=mode)
    return minibatch_run(session, stein.step, len(y), batch)


def leapfrog(x, y, beta, path, tuned):
    session = Session(validate=not tuned)
    with session.active():
        model = Regression(_flat if tuned else Network(), x, y, beta)
        fixed = {"step_size": 1e-3, "num_steps": path, "adapt_step_size": False, "adapt_mass_matrix": False}
        kernel = infer.HMC(model, jit_compile=tuned, ignore_jit_warnings=True, **fixed)
        kernel.setup(0)

    def run(paths):
        point = kernel.initial_params
        with session.active():
            for _ in range(paths):
                point = kernel.sample(point)
        return paths * kernel.num_steps

    return run
