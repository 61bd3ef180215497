"""The last layers of two models from Hugging Face: the cost of a fit, beside a plain forward pass.

`python -m benchmarks.pretrained DistilBERT` runs only that model. The other is `ResNet-50`.
"""

import random
from functools import partial

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification, AutoTokenizer

import laplacebnn as lb
from benchmarks.measuring import chosen, print_header, print_row, time_in_turn

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORDS = (["dull", "clumsy", "tedious", "forgettable"], ["moving", "clever", "delightful", "gripping"])
N_REVIEWS = 256
N_PICTURES = 64
REPEATS = 2


def reviews():
    """Return DistilBERT, and a loader of made-up reviews of uneven length, in padded batches."""
    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(SENTIMENT)
    labels = [row % 2 for row in range(N_REVIEWS)]
    texts = ["The film is " + " and ".join(random.choices(WORDS[k], k=random.randint(1, 12))) + "." for k in labels]

    def collate(rows):
        some_texts, some_labels = zip(*rows)
        return tokenizer(list(some_texts), padding=True, return_tensors="pt"), torch.tensor(some_labels)

    loader = DataLoader(list(zip(texts, labels)), batch_size=32, collate_fn=collate)
    return AutoModelForSequenceClassification.from_pretrained(SENTIMENT), loader


def pictures():
    """Return ResNet-50, and batches of random pixels, which take as long as real pictures."""
    torch.manual_seed(0)
    images = torch.randn(N_PICTURES, 3, 224, 224)
    labels = torch.randint(1000, (N_PICTURES,))
    batches = [({"pixel_values": x}, y) for x, y in zip(images.split(8), labels.split(8))]
    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), batches


@torch.no_grad()
def forward(net, loader):
    return torch.cat([net(**x).logits for x, _ in loader])


def fit_and_tune(net, loader):
    """Yield after the fit, and after the tuning."""
    head = lb.Model(net, lb.Categorical()).restrict("last_layer")
    posterior = lb.fit(head, loader, lb.Laplace(structure="kron", optimizer=None, tune=None), progress=False)
    yield
    yield lb.tune(posterior)


def measure(net, loader):
    """Return the number of rows, and the seconds of the forward pass, the fit and the tuning."""
    first_batch = next(iter(loader))
    sides = {"forward": partial(forward, net), "fit": partial(fit_and_tune, net)}
    [plain], [fitted] = time_in_turn(sides, [loader], repeats=REPEATS, warm_up=[first_batch]).values()

    mean = fitted.result.predictive(first_batch[0], progress=False).output_mean
    torch.testing.assert_close(mean, plain.result[: len(mean)], atol=1e-3, rtol=1e-3)
    return len(plain.result), plain.seconds, *fitted.stages


def main():
    models = {"DistilBERT": reviews, "ResNet-50": pictures}
    [names] = chosen(models)
    print_header("model", "rows", "forward pass, s", "fit, s", "ratio", "factorising and tuning, s")
    for name in names:
        rows, plain, fitting, tuning = measure(*models[name]())
        print_row(name, rows, f"{plain:.1f}", f"{fitting:.1f}", f"{fitting / plain:.2f}", f"{tuning:.1f}")


if __name__ == "__main__":
    main()
