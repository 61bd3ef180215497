"""Find the wrong labels in a training set, from one fit: they are the rows that the others explain least."""

import numpy as np
from sklearn.datasets import load_digits

import laplacebnn as lb

images, true_labels = load_digits(return_X_y=True)
random = np.random.default_rng(0)
is_wrong = random.random(len(images)) < 0.1
labels = (true_labels + is_wrong * random.integers(1, 10, len(images))) % 10

model = lb.Model(lb.mlp(64, 32, 10, seed=0), lb.Categorical())
post = lb.fit(model, (images, labels), lb.Laplace(structure="kron"))
left_out = lb.leave_one_out(post, (images, labels))
suspects = left_out.log_prob(labels).argsort().numpy()

for row in suspects[:5]:
    print(f"row {row}: labelled {labels[row]}, looks like {left_out.probs[row].argmax()}, and is {true_labels[row]}")
found = is_wrong[suspects[: is_wrong.sum()]].mean()
print(f"{found:.0%} of the {is_wrong.sum()} most suspect rows have a wrong label")
