"""Label the rows of a pool that teach the most, and compare with labelling at random."""

import numpy as np
from sklearn.datasets import make_friedman1

import laplacebnn as lb

x, y = make_friedman1(3000, n_features=6, noise=0.1, random_state=0)
x_test, y_test = x[2000:], y[2000:]

errors = {}
for name in ("random", "chosen"):
    labelled = np.arange(20)
    for _ in range(6):
        posterior = lb.fit(lb.Model(lb.wide(6, 1)), (x[labelled], y[labelled]))
        pool = np.setdiff1d(np.arange(2000), labelled)
        # With the pool as the targets, the picks are those that best predict the pool.
        picks = lb.select(posterior, x[pool], 10, targets=x[pool]) if name == "chosen" else np.arange(10)
        labelled = np.append(labelled, pool[picks])
    posterior = lb.fit(lb.Model(lb.wide(6, 1)), (x[labelled], y[labelled]))
    errors[name] = np.sqrt(np.mean((posterior.predictive(x_test).mean.numpy()[:, 0] - y_test) ** 2))
    print(f"{len(labelled)} {name} rows: test RMSE {errors[name]:.3f}")

print(
    "Length scales, of which the last is an unused input's:", posterior.model.network.scales.detach().round(decimals=1)
)
