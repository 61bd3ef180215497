"""Work stays on the network's device, and in full precision."""

import gc

import pytest
import torch
from torch import backends, nn
from torch.utils._python_dispatch import TorchDispatchMode

import laplacebnn as lb
from laplacebnn.core.devices import copy_to_device
from tests.problems import AS_GIVEN, blobs, close, plane, randn, small_model, wave

# The fits here are cut short, since only their tensors' devices matter.
pytestmark = pytest.mark.filterwarnings(
    *(f"ignore:{what} did not converge" for what in ("VI", "SVGD", "HMC", "The search for w_MAP", "alpha and beta"))
)
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
ROWS, X_NEW = wave(30), randn(4, 2, seed=9)
IMAGES = randn(12, 1, 6, 6), torch.arange(12) % 3
SHORT = lb.Evidence(max_rounds=3)


def convolutional(dtype=torch.float64):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 3)
    return nn.Sequential(*layers).to(dtype)


def laplace(structure="full", curvature="ggn", optimizer=None):
    return lb.Laplace(structure=structure, curvature=curvature, optimizer=optimizer, tune=SHORT)


def classifier():
    return lb.Model(convolutional(), lb.Categorical())


#: The model, its rows and the method. The first do not depend on the device's random numbers.
DETERMINISTIC = {
    "full": (small_model, ROWS, laplace()),
    "dual": (lambda: small_model(hidden=12, groups="ard"), ROWS, laplace()),
    "exact": (small_model, ROWS, laplace(curvature="exact")),
    "kron": (classifier, IMAGES, laplace("kron")),
    "diag": (classifier, IMAGES, laplace("diag", "empirical_fisher")),
    "low rank": (small_model, ROWS, laplace(lb.LowRank(19))),
    "last layer": (lambda: classifier().restrict("last_layer"), IMAGES, laplace("kron", optimizer="cg")),
    "a beta per output": (lambda: small_model(2, (), 2, lb.Gaussian([1, 2])), plane(30, 2, 2), lb.Laplace()),
    "Student-t": (lambda: small_model(hidden=(), likelihood=lb.StudentT()), ROWS, lb.Laplace()),
    "Bernoulli": (lambda: small_model(hidden=(), likelihood=lb.Bernoulli()), blobs(30, 2), lb.Laplace()),
    "Poisson": (lambda: small_model(hidden=(), likelihood=lb.Poisson()), blobs(30), lb.Laplace()),
    "varying noise": (lambda: small_model(2, (), 2, lb.HeteroscedasticGaussian()), ROWS, lb.Laplace()),
}
CASES = DETERMINISTIC | {
    "CG": (lambda: small_model(groups="ard"), ROWS, laplace(optimizer="cg")),
    "L-BFGS": (small_model, ROWS, laplace("kron", optimizer=lb.LBFGS(max_steps=2))),
    "Adam": (small_model, ROWS, laplace("diag", optimizer=lb.Adam(steps=5, batch_size=8, max_steps=2))),
    "sampled Fisher": (classifier, IMAGES, laplace("kron", lb.SampledFisher(1))),
    **{
        family: (small_model, ROWS, lb.VI(family, steps=4, batch_size=8, learn_beta=True))
        for family in ("mean_field", "full_rank", "planar", "radial", "hierarchical", "gp")
    },
    "SVGD": (small_model, ROWS, lb.SVGD(4, steps=4)),
    "HMC": (small_model, ROWS, lb.HMC(warmup=60, samples=8, max_leapfrog=2)),
}


def answers(post, rows):
    x, y = (part[:4] for part in rows)
    predictive = post.predictive(x)
    return [predictive.mean, predictive.variance, predictive.output_variance, predictive.log_prob(y)]


def everything(model, rows, method, path):
    post, x = lb.fit(model, rows, method), rows[0][:4]
    predictive = post.predictive(x)
    found = [*answers(post, rows), *predictive.interval(), predictive.entropy(), predictive.mutual_information()]
    found += [predictive.sample(2, seed=0), post.sample(2, seed=0)]
    lb.save(post, path)
    found += answers(lb.load(path, net=model.function.module), rows)
    if isinstance(method, lb.Laplace):
        found += [post.covariance(), post.output_covariance(x), post.sample_outputs(x, 2, seed=0), post.eigenvalues]
        found += [post.elbo(samples=4), post.update(rows, optimizer=None).log_evidence]
    return found


@pytest.fixture
def few_draws(monkeypatch):
    """Entropies loop over Monte Carlo draws. To compare two seeded runs, a few draws serve as well as many."""
    monkeypatch.setattr("laplacebnn.likelihoods.general.mixture.DRAWS", 8)
    monkeypatch.setattr("laplacebnn.likelihoods.gaussian.DRAWS", 8)


@pytest.mark.usefixtures("few_draws")
@pytest.mark.parametrize("case", CASES)
def test_no_tensor_is_made_on_the_default_device(case, tmp_path):
    make, rows, method = CASES[case]
    model = make()
    expected = everything(model, rows, method, tmp_path / "file")
    with torch.device("meta"):
        found = everything(model, rows, method, tmp_path / "file")
    torch.testing.assert_close(found, expected)


def test_tuning_and_comparing_ignore_the_default_device():
    def work(network):
        post = lb.fit(lb.Model(network, prior=lb.Prior([1.0], mean=[0.1] * 3)), tuple(part.numpy() for part in ROWS))
        tuned = {"a": lb.tune(post, leave_one_out=ROWS), "b": lb.tune(post, validation=wave(30, seed=2))}
        return [answers(one, ROWS) for one in tuned.values()], lb.compare(tuned, ROWS, reference="a")["b"]["distance"]

    network = lb.mlp(2, (), 1, seed=0)
    with torch.device("meta"):
        found = work(network)
    torch.testing.assert_close(found, work(network))


@pytest.mark.parametrize(
    "method", [lb.Laplace(), lb.VI("planar", steps=4), lb.SVGD(steps=4), lb.HMC(warmup=0, samples=8)]
)
@pytest.mark.filterwarnings("ignore:The approximation fails its check")
def test_a_density_ignores_the_default_device(method):
    def draws():
        support = [torch.distributions.constraints.real, torch.distributions.constraints.positive]
        return lb.fit(lb.Density(lambda z: -(z - 1).square().sum(1), 2, support=support), method=method).sample(
            3, seed=0
        )

    with torch.device("meta"):
        found = draws()
    close(found, draws())


def tensors_in(value, seen):
    if isinstance(value, torch.Tensor):
        yield value
    elif (
        id(value) not in seen
        and not isinstance(value, type)
        and (isinstance(value, nn.Module) or not callable(value) or hasattr(value, "slots"))
    ):
        seen.add(id(value))
        for part in gc.get_referents(value):
            yield from tensors_in(part, seen)


@pytest.mark.parametrize("case", ["dual", "kron", "last layer", "Student-t", "planar", "gp", "HMC"])
def test_to_moves_every_tensor_and_leaves_the_original(case):
    make, rows, method = CASES[case]
    post = lb.fit(make(), rows, method)
    before, there = answers(post, rows), post.to("meta")
    assert {tensor.device.type for tensor in tensors_in(there, set())} == {"meta"} == {there.model.device.type}
    torch.testing.assert_close(answers(post, rows), before)
    assert post.to("cpu") is post


@pytest.mark.parametrize("wrap", [torch.nn.Identity, torch.jit.script, nn.utils.parametrizations.weight_norm])
@pytest.mark.filterwarnings("ignore:The network is far from linear")
def test_a_moved_posterior_answers_alike(wrap):
    network = lb.mlp(2, 3, 1, seed=0)
    network[0] = network[0] if wrap is nn.Identity else wrap(network[0])
    post = lb.fit(lb.Model(network), ROWS, laplace())
    copied = copy_to_device(post, post.model.device, post.model.copies_on(post.model.device))
    assert copied.model.function.module is not post.model.function.module
    close(copied.predictive(X_NEW, samples=5).mean, post.predictive(X_NEW, samples=5).mean)
    torch.testing.assert_close(answers(copied, ROWS), answers(post, ROWS))


def test_to_refuses_a_dtype():
    with pytest.raises(TypeError, match="Pass a device"):
        lb.fit(small_model(), ROWS, AS_GIVEN).to(torch.float32)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
def test_a_half_precision_network_has_a_float32_curvature(half, structure):
    network, rows = convolutional(half), (IMAGES[0].to(half), IMAGES[1])
    found = lb.fit(lb.Model(network, lb.Categorical()), rows, laplace(structure))
    expected = lb.fit(lb.Model(convolutional(half).double(), lb.Categorical()), rows, laplace(structure))
    close(found.predictive(rows[0]).output_variance, expected.predictive(rows[0]).output_variance, 1e-4)
    assert next(network.parameters()).dtype == half


@pytest.mark.parametrize("method", [laplace("kron"), laplace("diag"), lb.VI(steps=4)], ids=["kron", "diag", "VI"])
def test_autocast_changes_nothing(method, tmp_path):
    model = lb.Model(convolutional(torch.float32), lb.Categorical())
    with torch.autocast("cpu", torch.bfloat16):
        found = everything(model, IMAGES, method, tmp_path / "file")
        assert torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(found, everything(model, IMAGES, method, tmp_path / "file"), rtol=0, atol=0)


def test_a_networks_own_autocast_is_refused():
    class Rounding(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).float()

    with pytest.raises(ValueError, match="half precision"):
        lb.fit(lb.Model(Rounding(*lb.mlp(2, 3, 1, dtype=torch.float32))), ROWS, AS_GIVEN)


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_tf32_is_off_inside_and_is_put_back(precision):
    def settings():
        return torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32

    seen, network = set(), lb.mlp(2, 3, 1, dtype=torch.float32)
    network.register_forward_hook(lambda *_: seen.add(settings()))
    torch.set_float32_matmul_precision(precision)
    try:
        before = settings()
        lb.fit(lb.Model(network), ROWS, AS_GIVEN).predictive(X_NEW)
        assert seen == {("highest", False, False)} and settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")


class Waits(TorchDispatchMode):
    """Counts the operations whose result the host must wait for."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__.startswith(("_local_scalar_dense", "nonzero", "equal", "lift_fresh"))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "method",
    [
        lambda steps: lb.VI("mean_field", steps=steps, batch_size=8),
        lambda steps: lb.VI("planar", steps=steps, batch_size=8),
        lambda steps: lb.SVGD(4, steps=steps, batch_size=8),
        lambda steps: lb.Laplace(optimizer=lb.Adam(steps=steps, batch_size=8, max_steps=1), tune=None),
    ],
    ids=["mean field", "planar", "SVGD", "Adam"],
)
def test_a_step_does_not_wait_for_the_device(method):
    def waits(steps):
        with Waits() as counter:
            lb.fit(small_model(hidden=()), ROWS, method(steps))
        return counter.count

    assert waits(40) - waits(10) < 5


@cuda
@pytest.mark.parametrize("case", CASES)
def test_cuda_gives_the_cpus_result(case, tmp_path):
    make, rows, method = CASES[case]
    on_cpu = lb.fit(make(), rows, method)
    expected, model = answers(on_cpu, rows), lb.fit(make(), rows, laplace("diag")).to("cuda").model
    model = model.replace(alpha=make().alpha, beta=make().beta)
    assert all(part.is_cuda for part in everything(model, rows, method, tmp_path / "file")[:10])
    on_gpu = lb.fit(model, rows, method)
    for found in answers(on_gpu, rows), answers(on_cpu.to("cuda"), rows):
        for one, other in zip(found, expected) if case in DETERMINISTIC else ():
            close(one, other, 1e-6)
    reopened = lb.load(tmp_path / "file", net=make().to_module())
    torch.testing.assert_close(answers(reopened, rows), answers(on_gpu.to("cpu"), rows), rtol=1e-4, atol=1e-6)


@cuda
@pytest.mark.parametrize("method", [lb.VI("full_rank"), lb.SVGD(100), lb.HMC()], ids=["VI", "SVGD", "HMC"])
def test_cuda_samples_a_linear_models_posterior(method):
    exact = lb.fit(small_model(hidden=()), ROWS, lb.Laplace(tune=None)).predictive(X_NEW)
    found = lb.fit(lb.Model(lb.mlp(2, (), 1, seed=0).cuda()), ROWS, method).predictive(X_NEW)
    close(found.mean, exact.mean, 0.05)
    close(found.epistemic_variance, exact.epistemic_variance, 0.3)


@cuda
def test_cuda_autocast_and_tf32_change_nothing():
    expected = lb.fit(classifier(), IMAGES, laplace("kron")).predictive(IMAGES[0]).output_variance
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda"):
            post = lb.fit(lb.Model(convolutional(torch.float32).cuda(), lb.Categorical()), IMAGES, laplace("kron"))
            close(post.predictive(IMAGES[0]).output_variance, expected, 1e-4)
    finally:
        torch.set_float32_matmul_precision("highest")
