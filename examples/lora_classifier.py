"""Error bars for a LoRA adapter on distilgpt2, which it downloads, trained to tell numpy's docstrings from torch's."""

import inspect
import random

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import laplacebnn as lb

NAME = "distilbert/distilgpt2"
torch.manual_seed(0)
rows = [
    (sentence, label)
    for label, library in enumerate((np, torch.nn))
    for sentence in sorted({(inspect.getdoc(value) or "").split("\n")[0] for value in vars(library).values()})[1:81]
]
random.Random(0).shuffle(rows)

tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
batches = []
for first in range(0, len(rows), 16):
    sentences, labels = zip(*rows[first : first + 16])
    tokens = tokenizer(list(sentences), padding=True, truncation=True, max_length=10, return_tensors="pt")
    batches.append({**tokens, "labels": torch.tensor(labels)})
train, validation, test = batches[:4], batches[4:7], batches[7:]

base = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2, pad_token_id=tokenizer.pad_token_id)
network = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=4, fan_in_fan_out=True))
adam = torch.optim.Adam(network.parameters(), lr=2e-3)
for batch in 5 * train:
    adam.zero_grad()
    network(**batch).loss.backward()
    adam.step()

# Only the adapter and the head require grad, so only they get a posterior.
posterior = lb.fit(lb.Model(network, lb.Categorical()), train, lb.Laplace(structure="kron", optimizer=None))
posterior = lb.tune(posterior, validation=validation)
scores = lb.compare({"laplace": posterior}, test)
print(posterior, scores, sep="\n")
