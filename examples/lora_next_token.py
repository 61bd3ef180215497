"""Next tokens with error bars, from a LoRA adapter on distilgpt2, which it downloads."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import laplacebnn as lb

NAME = "distilbert/distilgpt2"
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
network = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), LoraConfig(r=4, fan_in_fan_out=True))

lines = [f"Pump {number} is {'running' if number % 2 else 'shut down for repair'}." for number in range(8)]
tokens = dict(tokenizer(lines, padding=True, return_tensors="pt"))
labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)
adam = torch.optim.Adam(network.parameters(), lr=5e-3)
for _ in range(15):
    adam.zero_grad()
    network(**tokens, labels=labels).loss.backward()
    adam.step()

# Position t predicts token t + 1, and padding is ignored.
next_tokens = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
method = lb.Laplace(structure="kron", curvature="sampled_fisher", optimizer=None)
posterior = lb.fit(lb.Model(network, lb.Categorical()), (tokens, next_tokens), method)
print(posterior)

prediction = posterior.predictive(dict(tokenizer(["Pump 3 is"], return_tensors="pt")))
likeliest = prediction.probs[0, -1].topk(3)
for probability, token in zip(*likeliest):
    print(f"{tokenizer.decode(token)!r}: {probability:.2f}")
