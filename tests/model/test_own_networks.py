"""Networks that take derivatives, mix rows, shift their labels or have sparse gradients."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import laplacebnn as lb
from laplacebnn.core.errors import TooLargeError
from laplacebnn.model.joints import make_log_joint
from tests import reference
from tests.architectures import Net
from tests.problems import close, randn

AS_GIVEN = lb.Laplace(optimizer=None, tune=None)
UNIT_NOISE = lb.Gaussian(1.0)


def dense_covariance(net, x, y, beta=1.0):
    curvature = reference.gauss_newton(net, x, reference.squared_error(y, beta))
    return torch.linalg.inv(curvature + torch.eye(len(curvature)))


# Derivatives in the forward pass


def energy(m, x):
    return m.head(m.body(x).tanh())


def by_hand(m, x):
    return ((1 - m.body(x).tanh().square()) * m.head.weight) @ m.body.weight


def slope(m, x, **options):
    return torch.autograd.grad(energy(m, x).sum(), x, **options)[0]


def by_backward(m, x):
    x = x.detach().requires_grad_()
    energy(m, x).sum().backward(create_graph=True)
    return x.grad


def by_dual_numbers(m, x):
    with forward_ad.dual_level():
        duals = [energy(m, forward_ad.make_dual(x, axis.expand_as(x).clone())) for axis in torch.eye(2).to(x)]
        return torch.cat([forward_ad.unpack_dual(dual).tangent for dual in duals], 1)


GRADIENTS = {
    "grad": lambda m, x: slope(m, x.requires_grad_(), create_graph=True),
    "enable_grad": torch.enable_grad()(lambda m, x: slope(m, x.detach().requires_grad_(), create_graph=True)),
    "inputs that require grad": lambda m, x: slope(m, x, create_graph=True),
    "backward": by_backward,
    "func.grad": lambda m, x: torch.func.grad(lambda x: energy(m, x).sum())(x),
    "jacrev": lambda m, x: torch.func.vmap(torch.func.jacrev(lambda row: energy(m, row)))(x)[:, 0],
    "jacfwd": lambda m, x: torch.func.vmap(torch.func.jacfwd(lambda row: energy(m, row)))(x)[:, 0],
    "dual numbers": by_dual_numbers,
}


def field(function):
    torch.manual_seed(0)
    return Net(function, head=nn.Linear(3, 1), body=nn.Linear(2, 3)).double()


@pytest.mark.filterwarnings("ignore:Using backward", "ignore:.*torch.jit.script")
@pytest.mark.parametrize("style", GRADIENTS)
def test_a_gradient_as_the_output_equals_its_formula(style):
    net, formula, x, y = field(GRADIENTS[style]), field(by_hand), randn(6, 2), randn(6, 2, seed=1)
    covariance = dense_covariance(formula, x, y)
    post = lb.fit(lb.Model(net, UNIT_NOISE), (x, y), AS_GIVEN)
    close(post.covariance(), covariance)
    with torch.inference_mode():
        variance = post.predictive(x + 1).output_variance
    close(variance, reference.output_variance(formula, x + 1, covariance))
    sampled = post.predictive(x, samples=3).mean
    close(sampled, lb.fit(lb.Model(formula, UNIT_NOISE), (x, y), AS_GIVEN).predictive(x, samples=3).mean)
    assert not sampled.requires_grad

    exact = lb.fit(lb.Model(net, UNIT_NOISE), (x, y), lb.Laplace(curvature="exact", optimizer=None, tune=None))
    close(exact.eigenvalues, torch.linalg.eigvalsh(reference.hessian(formula, x, reference.squared_error(y))).flip(0))

    # All that VI, SVGD and HMC see.
    points = randn(2, post.model.dim)
    found, expected = (make_log_joint(lb.Model(module, UNIT_NOISE), (x, y)) for module in (net, formula))
    close(found.log_prob(points), expected.log_prob(points))
    close(found.value_and_grad(points)[1], expected.value_and_grad(points)[1])

    head = lb.fit(lb.Model(net, UNIT_NOISE).restrict("last_layer"), (x, y), lb.Laplace(tune=None))
    assert list(head.std()) == ["head.weight", "head.bias"]
    design = reference.jacobian(formula, x)[1].flatten(0, 1)[:, :4]
    close(head.model.weights, torch.linalg.solve(design.T @ design + torch.eye(4), design.T @ y.flatten()), 1e-4)


def test_a_second_derivative_beside_the_value():
    def function(m, x):
        first = slope(m, x.requires_grad_(), create_graph=True)
        second = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)[0]
        return torch.cat([energy(m, x), second], 1)

    net, x, y = field(function), randn(5, 2), randn(5, 3)
    close(lb.fit(lb.Model(net, UNIT_NOISE), (x, y), AS_GIVEN).covariance(), dense_covariance(net, x.clone(), y))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("subset", ["*", "last_layer"])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: slope(m, x, create_graph=m.training),
        lambda m, x: torch.cat([energy(m, x), 1e-6 * slope(m, x)[:, :1]], 1),
        lambda m, x: energy(m, x) + slope(m, x, create_graph=True).detach(),
        lambda m, x: energy(m, x) + GRADIENTS["jacrev"](m, x).detach(),
        lambda m, x: energy(m, x) + by_dual_numbers(m, x).detach(),
        lambda m, x: energy(m, x) + torch.autograd.functional.jacobian(lambda x: energy(m, x).sum(), x),
    ],
)
def test_a_derivative_that_drops_its_graph_is_refused(function, subset):
    with pytest.raises(ValueError, match=r"drops its graph.*create_graph=True"):
        lb.fit(lb.Model(field(function)).restrict(subset), (randn(5, 2), randn(5, 2)), AS_GIVEN)


def test_a_derivative_needs_no_graph_if_it_is_unused_or_of_frozen_layers():
    x, y = randn(5, 2), randn(5, 1)
    unused = field(lambda m, x: {"saliency": slope(m, x), "logits": energy(m, x)})
    close(lb.fit(lb.Model(unused, UNIT_NOISE), (x, y), AS_GIVEN).covariance(), dense_covariance(field(energy), x, y))
    net = field(lambda m, x: m.top(slope(m, x))).requires_grad_(False)
    net.top = nn.Linear(2, 1).double()
    expected = reference.linear_posterior(by_hand(net, x), y, 1.0, 1.0)[1]
    close(lb.fit(lb.Model(net, UNIT_NOISE), (x, y), AS_GIVEN).covariance(), expected)


# Rows that are not independent


def near(x):
    return (torch.cdist(x, x) < 0.5).to(x)


MIXERS = {
    "sum over neighbours": lambda m, x: near(x) @ x,
    "mean over neighbours": lambda m, x: near(x) @ x / near(x).sum(1, keepdim=True),
    "sorting": lambda m, x: x.sort(0).values,
    "behind a gate at zero": lambda m, x: x + m.gate * x.mean(0),
}


@pytest.mark.parametrize("name", MIXERS)
def test_rows_that_mix_are_refused_though_the_first_do_not(name):
    x = randn(80, 2)
    x[:20] = torch.arange(-30, -10)[:, None]
    net = nn.Sequential(Net(MIXERS[name], gate=nn.Parameter(torch.zeros(1))), nn.Linear(2, 1)).double()
    with pytest.raises(ValueError, match="rest of its batch"):
        lb.fit(lb.Model(net, UNIT_NOISE), (x, x[:, :1]), AS_GIVEN)


def test_one_pair_of_neighbours_among_many_rows_is_found():
    x = 2.0 * torch.arange(400).repeat(2, 1).T.double()
    x[301] = x[77] + 0.1
    net = nn.Sequential(Net(MIXERS["mean over neighbours"]), nn.Linear(2, 1)).double()
    with pytest.raises(ValueError, match="rest of its batch"):
        lb.fit(lb.Model(net), (x, x[:, :1]), AS_GIVEN)


def test_attention_across_the_batch_is_refused_in_batches_of_one_row():
    net, x = nn.TransformerEncoderLayer(4, 1, 4).double(), randn(4, 3, 4)
    with pytest.raises(ValueError, match="batch_first=True"):
        lb.fit(lb.Model(net, UNIT_NOISE), [(row, row) for row in x.split(1)], AS_GIVEN)


def test_graphs_are_refused_as_a_list_of_edges_and_fit_as_rows():
    def function(m, nodes, adjacency):
        return m.head((adjacency @ m.body(nodes).tanh()).sum(1))

    net, y = field(function), randn(4, 1)
    with pytest.raises(ValueError, match=r"each graph one row.*adjacency"):
        lb.fit(lb.Model(net, UNIT_NOISE), ((randn(12, 2), torch.randint(12, (2, 30))), y), AS_GIVEN)
    x = randn(4, 3, 2), (randn(4, 3, 3) > 0).double()
    close(lb.fit(lb.Model(net, UNIT_NOISE), (x, y), AS_GIVEN).covariance(), dense_covariance(net, x, y))


# The labels of language models


class Tokens(nn.Module):
    """Gives a logit of 4 to the token that is `step` above each input, and has the loss `loss(logits, labels)`."""

    def __init__(self, step, loss):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(4 * torch.eye(5).double().roll(step, 1), freeze=False)
        self.loss = loss

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        return SimpleNamespace(logits=logits, loss=None if labels is None else self.loss(logits.mT, labels))


def shifted_loss(logits, labels):
    return functional.cross_entropy(logits[..., :-1], labels[:, 1:], label_smoothing=0.1, reduction="sum")


def fit_tokens(net, shift=False):
    ids = (torch.arange(4)[:, None] + torch.arange(6)) % 5
    labels = ids.clone()
    labels[:, 0] = labels[:3] = labels[:, -1] = -100
    if shift:
        labels = functional.pad(labels[:, 1:], (0, 1), value=-100)
    post = lb.fit(lb.Model(net, lb.Categorical(class_dim=-1)), [{"input_ids": ids, "labels": labels}], AS_GIVEN)
    curvature = reference.gauss_newton(net, ids, reference.cross_entropy(labels))
    close(post.covariance(), torch.linalg.inv(curvature + torch.eye(25)))


@pytest.mark.parametrize("step", [1, 3])
def test_labels_that_the_networks_loss_would_shift_are_refused_until_shifted(step):
    with pytest.raises(ValueError, match=r"Shift them.*labels\[:, 1:\]"):
        fit_tokens(Tokens(step, shifted_loss))
    fit_tokens(Tokens(step, shifted_loss), shift=True)


def test_a_next_token_model_with_no_loss_of_its_own_is_warned_of():
    with pytest.warns(lb.FitWarning, match="Shift them"):
        fit_tokens(Tokens(1, None))


@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize(
    "loss", [None, functional.cross_entropy, lambda logits, y: functional.cross_entropy(logits[..., 1:], y[:, 1:])]
)
def test_an_autoencoder_of_tokens_keeps_its_labels(loss, step):
    fit_tokens(Tokens(step, loss))


# Sparse gradients


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_embedding_has_the_posterior_of_a_linear_model(kind):
    net = kind(4, 1, sparse=True).double()
    ids, y = torch.randint(4, (12, 3) if kind is nn.EmbeddingBag else (12,)), randn(12, 1)
    design = functional.one_hot(ids.view(12, -1), 4).double().mean(1)
    covariance = torch.linalg.inv(design.T @ design + torch.eye(4))
    post = lb.fit(lb.Model(net, UNIT_NOISE), (ids, y), lb.Laplace(tune=None))
    close(post.covariance(), covariance)
    close(post.model.weights, covariance @ design.T @ y[:, 0], 1e-4)
    close(make_log_joint(post.model, (ids, y)).value_and_grad(torch.zeros(2, 4).double())[1][0], design.T @ y[:, 0])
    assert post.model.to_module().sparse and copy.deepcopy(post).predictive(ids).variance.isfinite().all()


def test_a_sparse_embedding_in_the_users_own_code_is_refused():
    net = Net(lambda m, ids: functional.embedding(ids, m.table, sparse=True), table=nn.Parameter(randn(4, 1)))
    with pytest.raises(ValueError, match="sparse=False"):
        lb.fit(lb.Model(net, UNIT_NOISE), (torch.arange(4), randn(4)), AS_GIVEN)


# Values that leave the graph


def without_graph(function):
    return lambda h: torch.no_grad()(function)(h)


def rescaled(function, dtype=torch.float64):
    torch.manual_seed(0)
    return Net(lambda m, x: m.head(function(m.body(x)).tanh()), body=nn.Linear(2, 4), head=nn.Linear(4, 1)).to(dtype)


def length(h):
    return h.norm(dim=1, keepdim=True)


def by_weight_norm(convert):
    return lambda m, x: m.head((m.body(x) / convert(m.body.weight.norm())).tanh())


CUTS = {
    "detach": lambda h: h / length(h).detach(),
    "data": lambda h: h / length(h.data),
    "in place": lambda h: h / length(h).clone().detach_(),
    "no_grad": lambda h: h / without_graph(length)(h),
    "a view under no_grad": lambda h: h / without_graph(lambda h: length(h[:, :3]))(h),
    "a copy under no_grad": lambda h: h + without_graph(lambda h: torch.zeros(h.shape, dtype=h.dtype).copy_(h))(h),
    "a tuple": lambda h: h - without_graph(lambda h: h.max(1, keepdim=True))(h).values,
    "numpy": lambda h: h + torch.from_numpy(h.numpy(force=True) ** 2),
    "a small part": lambda h: h + 0.02 * h.detach(),
    "straight through": lambda h: h + (h.round() - h).detach(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", CUTS)
def test_a_detached_part_is_refused_unless_its_weights_are_fixed(name, dtype):
    model, data = lb.Model(rescaled(CUTS[name], dtype), UNIT_NOISE), (randn(8, 2), randn(8, 1, seed=1))
    with pytest.raises(ValueError, match=r"some of body.weight, body.bias through a value that .* detaches"):
        lb.fit(model, data, AS_GIVEN)
    assert lb.fit(model.restrict("head.*"), data, AS_GIVEN).model.dim == 5


@pytest.mark.parametrize("convert", [torch.Tensor.item, torch.Tensor.tolist, float])
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_python_number_made_of_the_weights_is_refused(convert):
    net = Net(by_weight_norm(convert), body=nn.Linear(2, 4), head=nn.Linear(4, 1))
    with pytest.raises(ValueError, match=r"some of body.weight through"):
        lb.fit(lb.Model(net), (randn(8, 2), randn(8, 1)), AS_GIVEN)


def test_a_detached_part_behind_an_adapter_of_zeros_is_refused():
    net = rescaled(CUTS["detach"])
    nn.init.zeros_(net.head.weight)
    with pytest.raises(ValueError, match="detaches"):
        lb.fit(lb.Model(net), (randn(8, 2), randn(8, 1)), AS_GIVEN)


HARMLESS = {
    "a softmax's shift": (lambda h: (h - h.detach().amax(1, keepdim=True)).softmax(1), lambda h: h.softmax(1)),
    "a mask": (lambda h: h * (h.detach() > 0), torch.relu),
    "a constant": (lambda h: h + torch.ones_like(h), lambda h: h + 1),
    "unused": (lambda h: (h.detach().mean(), h)[1], lambda h: h),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", HARMLESS)
def test_a_detached_value_that_does_not_move_the_output_is_allowed(name, dtype):
    function, plain = HARMLESS[name]
    x, y = randn(8, 2), randn(8, 1, seed=1)
    post = lb.fit(lb.Model(rescaled(function, dtype), UNIT_NOISE, lb.Prior(1.0)), (x, y), AS_GIVEN)
    close(post.covariance(), dense_covariance(rescaled(plain), x, y), 1e-4)


# Encoder-decoders


class Translator(nn.Module):
    """Like BART, it feeds its decoder the labels shifted right, or failing those the source."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(5, 5).double()

    def forward(self, input_ids, decoder_input_ids=None, labels=None):
        if decoder_input_ids is None:
            decoder_input_ids = shifted_right(input_ids if labels is None else labels)
        return {"logits": self.table(decoder_input_ids) * self.table(input_ids).mean(1, keepdim=True)}


def shifted_right(tokens):
    return functional.pad(tokens[:, :-1], (1, 0))


def translations(length=6):
    source = (torch.arange(4)[:, None] + torch.arange(6)) % 5
    labels = (2 * source[:, :length] + 1) % 5
    return {"input_ids": source, "labels": labels}, {"decoder_input_ids": shifted_right(labels)}


@pytest.mark.parametrize("length", [6, 4])
def test_an_encoder_decoder_needs_its_decoders_inputs(length):
    batch, decoder = translations(length)
    model = lb.Model(Translator(), lb.Categorical(class_dim=-1), lb.Prior(1e10))
    with pytest.raises(ValueError, match="decoder_input_ids"):
        lb.fit(model, [batch], AS_GIVEN)
    post = lb.fit(model, [batch | decoder], AS_GIVEN)
    close(post.predictive([batch | decoder]).probs, Translator()(**batch)["logits"].softmax(-1), 1e-6)
    with pytest.raises(ValueError, match="decoder_input_ids"):
        lb.compare({"a": post}, [batch])
    with pytest.raises(ValueError, match="decoder_input_ids"):
        post.predictive([batch])


def test_compare_refuses_labels_that_a_fit_would():
    ids = (torch.arange(4)[:, None] + torch.arange(6)) % 5
    shifted = [{"input_ids": ids, "labels": functional.pad(ids[:, 1:], (0, 1), value=-100)}]
    post = lb.fit(lb.Model(Tokens(1, shifted_loss), lb.Categorical(class_dim=-1)), shifted, AS_GIVEN)
    assert lb.compare({"a": post}, shifted)["a"]["accuracy"] == 1
    with pytest.raises(ValueError, match="Shift them"):
        lb.compare({"a": post}, [{"input_ids": ids, "labels": ids}])


# Sizes


@pytest.mark.parametrize(
    "build", [lambda: lb.wide(1, 1, features=10**9), lambda: lb.wide(2, 10**7), lambda: lb.mlp(3, (10**5, 10**5), 1)]
)
def test_a_network_beyond_the_memory_limit_is_not_built(build, monkeypatch):
    monkeypatch.setenv("LAPLACEBNN_MEMORY_GB", "8")
    with pytest.raises(TooLargeError, match="LAPLACEBNN_MEMORY_GB"):
        build()
