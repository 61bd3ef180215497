"""A LoRA adapter on distilgpt2, which it downloads, and a U-Net with an image as its output."""

import inspect
import random
import time
import warnings

import numpy as np
import scipy.signal
import scipy.stats
import torch
from torch.nn.functional import cross_entropy

import laplacebnn as lb
from benchmarks import measuring
from examples import unet

LANGUAGE_MODEL = "distilbert/distilgpt2"
EPOCHS = 3
BATCH = 32


def sentences(tokenizer):
    """Return batches of docstrings' first lines, with the label 0 for numpy's and 1 for scipy's."""
    groups = ((np, np.linalg, np.random), (scipy.stats, scipy.signal))
    rows = []
    for label, modules in enumerate(groups):
        values = [value for module in modules for name, value in vars(module).items() if name[0] != "_"]
        lines = sorted({(inspect.getdoc(value) or "").split("\n\n")[0] for value in values if callable(value)})
        lines = [line for line in lines if " " in line and "(" not in line]
        rows += [(line, label) for line in random.Random(0).sample(lines, 192)]
    random.Random(0).shuffle(rows)
    batches = []
    for first in range(0, len(rows), BATCH):
        lines, labels = zip(*rows[first : first + BATCH])
        tokens = tokenizer(list(lines), padding=True, truncation=True, max_length=16, return_tensors="pt")
        batches.append((dict(tokens), torch.tensor(labels)))
    return batches


def lora():
    """256 training and 128 test sentences. The posterior sees no validation rows."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL, pad_token="<|endoftext|>")
    batches = sentences(tokenizer)
    train, test = batches[:8], batches[8:]
    base = AutoModelForSequenceClassification.from_pretrained(
        LANGUAGE_MODEL, num_labels=2, pad_token_id=tokenizer.pad_token_id
    )
    network = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=4, fan_in_fan_out=True)).train()
    adam = torch.optim.Adam(network.parameters(), lr=2e-3)

    def epoch(rows):
        for x, y in rows:
            adam.zero_grad()
            cross_entropy(network(**x).logits, y).backward()
            adam.step()

    def fit(rows):
        method = lb.Laplace(structure="kron", optimizer=None, tune=None)
        posterior = lb.fit(lb.Model(network, lb.Categorical()), rows, method, progress=False)
        yield
        yield lb.tune(posterior, progress=False)

    for _ in range(EPOCHS - 1):
        epoch(train)
    few = [({name: values[:2] for name, values in train[0][0].items()}, train[0][1][:2])]
    [tuned], [fitted] = measuring.time_in_turn({"epoch": epoch, "fit": fit}, [train], repeats=1, warm_up=few).values()
    labels = torch.cat([y for _, y in test])
    prediction = fitted.result.predictive([x for x, _ in test], progress=False)
    with torch.no_grad():
        plain = cross_entropy(torch.cat([network.eval()(**x).logits for x, _ in test]), labels)
    measuring.print_header("plain NLL", "Laplace NLL", "epoch, s", "curvature, s", "tuning, s", "times an epoch")
    seconds = (f"{value:.1f}" for value in (tuned.seconds, *fitted.stages, fitted.seconds / tuned.seconds))
    measuring.print_row(f"{plain:.3f}", f"{-prediction.log_prob(labels).mean():.3f}", *seconds)


def fit_tune_and_predict(network, train, validation, test, structure):
    started = time.process_time()
    posterior = lb.fit(lb.Model(network), train, lb.Laplace(structure=structure, optimizer=None), progress=False)
    posterior = lb.tune(posterior, validation=validation, progress=False)
    seconds = time.process_time() - started
    lower, upper = posterior.predictive(test[0], progress=False).interval(0.95)
    return seconds, float(((lower < test[1]) & (test[1] < upper)).float().mean())


def image():
    """64 training, 8 validation and 16 test images."""
    torch.manual_seed(1)
    train, validation, test = unet.images(64), unet.images(8), unet.images(16)
    arguments = (fit_tune_and_predict, unet.trained(*train), train, validation, test, "auto")
    (seconds, coverage), memory = measuring.in_fresh_process(measuring.with_peak_memory, *arguments)
    measuring.print_header("seconds to fit and tune", "peak MiB", "coverage")
    measuring.print_row(f"{seconds:.0f}", f"{memory:.0f}", f"{coverage:.1%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measuring.print_chosen_tables({"lora": lora, "image": image})
