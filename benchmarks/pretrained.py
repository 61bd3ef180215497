"""The last layers of two models from Hugging Face: the cost of a fit, beside a plain forward pass.

Times are CPU time. The forward pass and the fit are both warmed up, and then timed in turn, equally often.
"""

import random
import time

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification, AutoTokenizer

import laplacebnn as lb
from benchmarks.measuring import print_header, print_row

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORDS = (["dull", "clumsy", "tedious", "forgettable"], ["moving", "clever", "delightful", "gripping"])
N_REVIEWS = 256
N_PICTURES = 64
REPEATS = 3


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


def fit(net, loader):
    head = lb.Model(net, lb.Categorical()).restrict("last_layer")
    return lb.fit(head, loader, lb.Laplace(structure="kron", optimizer=None, tune=None), progress=False)


def cpu_timed(function, *arguments):
    """Return the function's result, and the CPU seconds that it took."""
    start = time.process_time()
    result = function(*arguments)
    return result, time.process_time() - start


def measure(net, loader):
    """Return the number of rows, and the best CPU seconds of the forward pass, the fit and the tuning."""
    first_batch = next(iter(loader))
    forward(net, [first_batch])
    fit(net, [first_batch])

    times = []
    for _ in range(REPEATS):
        logits, forward_seconds = cpu_timed(forward, net, loader)
        posterior, fit_seconds = cpu_timed(fit, net, loader)
        tuned, tune_seconds = cpu_timed(lb.tune, posterior)
        times.append((forward_seconds, fit_seconds, tune_seconds))

    mean = tuned.predictive(first_batch[0], progress=False).output_mean
    torch.testing.assert_close(mean, logits[: len(mean)], atol=1e-3, rtol=1e-3)
    return len(logits), *(min(column) for column in zip(*times))


def main():
    print_header("model", "rows", "forward pass, s", "fit, s", "ratio", "factorising and tuning, s")
    for name, load in (("DistilBERT", reviews), ("ResNet-50", pictures)):
        rows, plain, fitting, tuning = measure(*load())
        print_row(name, rows, f"{plain:.1f}", f"{fitting:.1f}", f"{fitting / plain:.2f}", f"{tuning:.1f}")


if __name__ == "__main__":
    main()
