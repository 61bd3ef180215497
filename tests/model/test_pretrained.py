"""Models that are downloaded, against their own libraries and plain autograd."""

import pytest
import torch
from torch import nn

import laplacebnn as lb
from tests.problems import close

pytestmark = pytest.mark.slow
NAME = "distilbert/distilgpt2"
SENTENCES = ["The valve leaks.", "It has run for ten years without a fault.", "Stop."]


def adapted(kind, task=None, **options):
    peft = pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    base = getattr(transformers, kind).from_pretrained(NAME, pad_token_id=tokenizer.pad_token_id, **options)
    config = peft.LoraConfig(task_type=task, r=2, fan_in_fan_out=True, init_lora_weights=False, layers_to_transform=[4])
    return peft.get_peft_model(base, config).eval(), tokenizer


def gradient(network, value):
    free = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, free, retain_graph=True)]).double()


def test_a_lora_classifier_has_the_variances_of_its_gradients():
    network, tokenizer = adapted("AutoModelForSequenceClassification", "SEQ_CLS", num_labels=2)
    tokens = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    model = lb.Model(network, lb.Categorical(), lb.Prior(alpha=10.0))
    post = lb.fit(model, (tokens, torch.tensor([0, 1, 0])), lb.Laplace(optimizer=None, tune=None))
    # Each sentence alone, with no padding.
    logits = [network(**tokenizer(line, return_tensors="pt")).logits[0] for line in SENTENCES]
    slopes = torch.stack([gradient(network, own[1] - own[0]) for own in logits])
    curvatures = torch.stack(logits).detach().double().softmax(1).prod(1)
    kernel = slopes @ slopes.T / 10
    expected = kernel - kernel @ torch.linalg.solve(kernel + curvatures.reciprocal().diag(), kernel)
    difference = torch.kron(torch.eye(3), torch.tensor([[-1.0, 1.0]])).double()
    close(difference @ post.output_covariance(tokens).double() @ difference.T, expected, 1e-2)


def test_next_tokens_with_padding_have_the_librarys_loss_and_the_variance_of_their_gradients():
    network, tokenizer = adapted("AutoModelForCausalLM")
    tokens = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)
    next_tokens = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    model = lb.Model(network, lb.Categorical(), lb.Prior(alpha=1e10))
    post = lb.fit(
        model,
        (tokens, next_tokens),
        lb.Laplace(structure="diag", curvature="sampled_fisher", optimizer=None, tune=None),
    )
    prediction = post.predictive(tokens)
    output = network(**tokens, labels=labels)
    close(-prediction.log_prob(next_tokens).sum() / (next_tokens >= 0).sum(), output.loss, 1e-3)
    # Under so tight a prior, the posterior is the prior. A softmax ignores a shift of all the logits.
    logits = output.logits[1, 3]
    centred = logits - (logits.softmax(0).detach() * logits).sum()
    expected = torch.stack([gradient(network, centred[token]).square().sum() for token in range(0, 50000, 2500)]) / 1e10
    assert 0.6 < prediction.output_variance[1, 3, :50000:2500].sum() / expected.sum() < 1.6


def test_the_head_of_timms_resnet_has_the_posterior_of_its_features():
    timm = pytest.importorskip("timm", exc_type=ImportError)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=1).eval()
    x, y = torch.randn(12, 3, 64, 64), torch.randn(12, 1)
    model = lb.Model(network, lb.Gaussian(4.0), lb.Prior(alpha=2.0)).restrict("last_layer")
    prediction = lb.fit(model, (x[:8], y[:8]), lb.Laplace(optimizer=None, tune=None)).predictive(x[8:])
    with torch.no_grad():
        features = network.forward_head(network.forward_features(x), pre_logits=True).double()
        close(prediction.mean, network(x[8:]), 1e-4)
    seen, new = nn.functional.pad(features, (0, 1), value=1.0).split(8)
    covariance = torch.linalg.inv(4 * seen.T @ seen + 2 * torch.eye(513))
    close(prediction.epistemic_variance[:, 0], (new @ covariance * new).sum(1), 1e-3)


@pytest.mark.parametrize("structure", ["full", "diag"])
@pytest.mark.parametrize("kind", ["linear", "convolution", "embedding"])
def test_dora_has_the_variances_of_finite_differences(kind, structure):
    peft = pytest.importorskip("peft")
    first, x = {
        "linear": (nn.Linear(3, 4), torch.randn(30, 3).double()),
        "convolution": (nn.Conv2d(2, 4, 2), torch.randn(30, 2, 2, 2).double()),
        "embedding": (nn.Embedding(5, 2), torch.randint(5, (30, 2))),
    }[kind]
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["0"], use_dora=True, init_lora_weights=False)
    network = peft.get_peft_model(nn.Sequential(first, nn.Flatten(), nn.Tanh(), nn.Linear(4, 1)), config).double()
    model = lb.Model(network, lb.Gaussian(10.0), lb.Prior(2.0))
    post = lb.fit(model, (x, torch.randn(30, 1)), lb.Laplace(structure=structure, optimizer=None, tune=None))

    def output(step):
        return model.replace(weights=model.weights + step).to_module()(x).detach()

    units = torch.eye(model.dim).double()
    jacobian = torch.cat([(output(1e-5 * unit) - output(-1e-5 * unit)) / 2e-5 for unit in units], 1)
    precision = 10 * jacobian.T @ jacobian + 2 * units
    covariance = (precision * units if structure == "diag" else precision).inverse()
    close(post.predictive(x).output_variance[:, 0], (jacobian @ covariance * jacobian).sum(1), 1e-5)


@pytest.mark.parametrize("kind", ["Bart", "T5"])
def test_an_encoder_decoder_has_the_librarys_loss_once_it_has_its_decoders_inputs(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "Bart": {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "init_std": 0.7},
        "T5": {"num_layers": 1, "d_ff": 8, "d_kv": 2, "decoder_start_token_id": 0},
    }[kind]
    config = getattr(transformers, f"{kind}Config")(vocab_size=12, d_model=16, **sizes)
    network = getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()
    labels = torch.randint(3, 12, (6, 5))
    labels[0, 3:] = -100
    batch = {"input_ids": torch.randint(3, 12, (6, 5)), "labels": labels}
    model = lb.Model(network, lb.Categorical(), lb.Prior(1e10)).restrict("*decoder*final_layer_norm*")
    method = lb.Laplace(structure="diag", optimizer=None, tune=None)
    with pytest.raises(ValueError, match="prepare_decoder_input_ids_from_labels"):
        lb.fit(model, [batch], method)
    whole = [batch | {"decoder_input_ids": network.prepare_decoder_input_ids_from_labels(labels)}]
    log_prob = lb.fit(model, whole, method).predictive(whole).log_prob(labels)
    close(-log_prob.sum() / (labels >= 0).sum(), network(**batch).loss, 1e-3)
