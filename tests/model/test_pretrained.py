"""Models that are downloaded, against their own libraries and plain autograd."""

import pytest
import torch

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
    next_tokens = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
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
    seen, new = torch.nn.functional.pad(features, (0, 1), value=1.0).split(8)
    covariance = torch.linalg.inv(4 * seen.T @ seen + 2 * torch.eye(513))
    close(prediction.epistemic_variance[:, 0], (new @ covariance * new).sum(1), 1e-3)
