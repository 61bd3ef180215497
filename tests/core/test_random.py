"""A seeded call has its own generator, with the numbers of torch's global one, whatever other threads do."""

import ast
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset

import laplacebnn as lb
from laplacebnn.core.devices import CPU
from laplacebnn.core.random import redirected, redirected_items, seeded
from laplacebnn.core.torch_compat import may_draw
from tests.extensions.isotropic import Isotropic

X = torch.linspace(-1, 1, 24).reshape(12, 2)
Y = X[:, :1].sin()


def repeated_draws():
    state = torch.get_rng_state()
    first = torch.rand(3)
    torch.set_rng_state(state)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        fixed = torch.rand(3)
    return torch.cat([first, fixed, torch.rand(6)])


def dropout_in_inference_mode():
    with torch.inference_mode():
        return functional.dropout(X.clone())


FOREIGN = {
    "factories": lambda: torch.randn(20) + torch.rand(20) + torch.randint(2, 9, (20,)) + torch.randperm(20),
    "likes": lambda: torch.randn_like(X) + torch.rand_like(X) + torch.randint_like(X, 9) + torch.normal(X, 2.0),
    "own generator": lambda: torch.rand(3, generator=torch.Generator().manual_seed(1)) + torch.rand(3),
    "student": lambda: distributions.StudentT(3.0).sample((5,)),
    "beta": lambda: distributions.Beta(2.0, 3.0).sample((5,)),
    "counts": lambda: distributions.NegativeBinomial(4, 0.5).sample((5,)) + distributions.Binomial(9, 0.5).sample((5,)),
    "categorical": lambda: distributions.Categorical(logits=X).sample(),
    "initialisers": lambda: nn.init.orthogonal_(nn.Linear(3, 3).weight) + nn.Embedding(3, 3).weight,
    "layers": lambda: functional.gumbel_softmax(functional.rrelu(functional.dropout(X), training=True)),
    "recurrent": lambda: nn.LSTM(2, 3, 2, dropout=0.5)(X)[0],
    "attention": lambda: nn.TransformerEncoderLayer(2, 1, 4)(X),
    "sobol": lambda: torch.quasirandom.SobolEngine(2, scramble=True).draw(3),
    "inference mode": dropout_in_inference_mode,
    "repeated": repeated_draws,
}


@pytest.mark.parametrize("draw", FOREIGN.values(), ids=FOREIGN)
def test_redirected_code_draws_what_it_would_after_manual_seed(draw):
    torch.manual_seed(3)
    expected = draw(), torch.rand(2)
    state = torch.manual_seed(4).get_state()
    with seeded(3, CPU), redirected():
        found = draw(), torch.rand(2)
        assert torch.equal(torch.default_generator.get_state(), state)
    assert all(map(torch.equal, found, expected))
    assert torch.random.default_generator is torch.default_generator


def test_torchscript_is_redirected():
    noisy = torch.jit.CompilationUnit("def noisy(x):\n    return x + torch.randn(x.shape)\n").noisy
    torch.manual_seed(3)
    expected = noisy(X)
    with seeded(3, CPU), redirected(noisy):
        assert torch.equal(noisy(X), expected)


@pytest.mark.slow
def test_a_checkpointed_dropout_repeats_its_mask_in_the_backward_pass():
    x = torch.ones(50, requires_grad=True)
    with seeded(3, CPU), redirected():
        output = checkpoint(functional.dropout, x, use_reentrant=False)
    output.sum().backward()
    assert torch.equal(x.grad, output)


class Augmented(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + torch.randn(2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gives_what_it_would_after_manual_seed(workers):
    loader = DataLoader(Augmented(), batch_size=3, shuffle=True, num_workers=workers)
    torch.manual_seed(3)
    expected = torch.cat(list(loader))
    with seeded(3, CPU):
        assert torch.equal(torch.cat(list(redirected_items(loader))), expected)


def test_every_random_operator_of_torch_is_known_by_its_name():
    missed = set()
    for name in dir(torch) + dir(torch.Tensor):
        packet = getattr(torch.ops.aten, name, None)
        if hasattr(packet, "overloads") and not may_draw(name):
            overloads = (getattr(packet, overload) for overload in packet.overloads())
            missed |= {name for overload in overloads if torch.Tag.nondeterministic_seeded in overload.tags}
    assert not {name for name in missed if not name.startswith("_")}


def test_no_draw_in_the_library_forgets_the_generator():
    draws = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal", "normal_"}
    draws |= {"uniform_", "bernoulli", "bernoulli_", "multinomial", "poisson", "exponential_", "random_"}
    forgotten = [
        f"{path.name}:{node.lineno}"
        for path in Path(lb.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in draws
        if not ast.unparse(node.func.value).endswith("random")  # numpy's
        if not any(keyword.arg == "generator" for keyword in node.keywords)
    ]
    assert not forgotten


class LayerDrop(nn.Linear):
    def forward(self, x):
        torch.rand(())  # some transformers draw even in eval mode, and ignore the result
        return super().forward(x)


def fitted(model, data, method, seed):
    return lb.fit(model, data, method, seed=seed, progress=False)


def laplace_calls():
    """Return functions of a seed."""
    model = lb.Model(lb.mlp(2, 2, 1, seed=0), lb.StudentT())
    posterior = fitted(model, (X, Y), lb.Laplace(optimizer=None), 0)
    extended = fitted(model, (X, Y), lb.Laplace(structure=Isotropic(), optimizer=None, tune=None), 0)
    pickled = pickle.dumps(posterior)
    drawing_model = lb.Model(LayerDrop(2, 3), lb.Categorical())
    loader = DataLoader(TensorDataset(X, torch.arange(12) % 3), batch_size=4, shuffle=True)
    method = lb.Laplace(curvature=lb.SampledFisher(1), optimizer=None, tune=None)
    return [
        lambda seed: lb.mlp(2, 30, 1, seed=seed)[2].weight,
        lambda seed: pickle.loads(pickled).sample(30, seed=seed),
        lambda seed: extended.sample(30, seed=seed),
        lambda seed: posterior.sample_outputs(X, 30, seed=seed),
        lambda seed: posterior.predictive(DataLoader(X, 6), samples=5, seed=seed).sample(3, seed=seed),
        lambda seed: fitted(drawing_model, loader, method, seed).eigenvalues,
    ]


def variational_calls():
    """Return functions of a seed, each with code of the user's that draws."""
    noisy = lb.Density(lambda z: -(z - torch.randn(2)).square().sum(1), 2)
    encoder = nn.Sequential(nn.Linear(2, 4), nn.Dropout())
    vae = lb.variational.VAE(1, encoder=encoder, likelihood="gaussian", hidden=(3,), steps=3)
    return [
        lambda seed: fitted(noisy, None, lb.VI(estimator="score", steps=3), seed).sample(2, seed=0),
        lambda seed: vae.fit(DataLoader(X, 4, shuffle=True), seed=seed, progress=False).generate(2, seed=0),
    ]


def check_on_threads(call):
    """Check that `call` gives on threads what it gives alone, and that a thread of the user's gets its own numbers."""
    alone = [call(seed) for seed in range(3)]
    assert not torch.equal(alone[0], alone[1])
    torch.manual_seed(11)
    drawn = []
    done = threading.Event()

    def draw():
        while not done.wait(1e-3):
            drawn.append(torch.rand(()))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(4) as pool:
        pool.submit(draw)
        try:
            together = list(pool.map(call, range(3)))
        finally:
            done.set()
            sys.setswitchinterval(interval)
    assert all(map(torch.equal, together, alone))
    drawn.append(torch.rand(()))
    torch.manual_seed(11)
    assert drawn == [torch.rand(()) for _ in drawn]


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.parametrize("calls", [laplace_calls, pytest.param(variational_calls, marks=pytest.mark.slow)])
def test_seeded_calls_on_threads_give_what_they_give_alone(calls):
    for call in calls():
        check_on_threads(call)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
def test_a_simulator_on_threads_draws_what_it_does_alone():
    def simulator(theta):
        return theta + torch.randn_like(theta) + torch.from_numpy(np.random.normal(size=theta.shape))

    method = lb.variational.LikelihoodFree(distributions.Normal(0.0, 1.0), simulator, samples=16, steps=2)
    np.random.seed(5)
    check_on_threads(lambda seed: method.fit(Y, seed=seed, progress=False).mean)
    assert np.random.rand() == np.random.RandomState(5).rand()


def test_no_seed_draws_from_the_global_generator():
    posterior = fitted(lb.Model(lb.mlp(2, (), 1, seed=0)), (X, Y), lb.Laplace(tune=None), 0)
    torch.manual_seed(8)
    assert torch.equal(posterior.sample(3), posterior.sample(3, seed=8))
    assert not torch.equal(posterior.sample(3), posterior.sample(3, seed=8))
