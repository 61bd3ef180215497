"""Fit a raw table with nothing set by hand, and draw error bars on a problem with one input."""

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import norm
from sklearn.datasets import load_diabetes
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import train_test_split

import laplacebnn as lb

table, progression = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
table["sex"] = table["sex"].map({1: "group A", 2: "group B"})
table.loc[::12, "bp"] = np.nan  # as in most real tables, some readings are missing
train, test, y, y_test = train_test_split(table, progression, test_size=0.2, random_state=0)

model = lb.BayesianMLPRegressor(random_state=0).fit(train, y)
print(f"Diabetes: {len(train)} rows to train and {len(test)} held out.\n\n{model}\n\n{model.posteriors_[0]}\n")

scores = lb.compare({"networks": model}, (test, y_test))["networks"]
x, x_test = (model.standardise(rows).numpy() for rows in (train, test))
mean, std = BayesianRidge().fit(x, y).predict(x_test, return_std=True)
covered = np.abs(y_test - mean) < norm.ppf(0.975) * std
print(f"{'held out':<16}log-likelihood  95% coverage")
print(f"{'networks':<16}{scores['log_likelihood']:>14.3f}{scores['coverage']:>14.1%}")
print(f"{'Bayesian ridge':<16}{norm.logpdf(y_test, mean, std).mean():>14.3f}{covered.mean():>14.1%}")

generator = np.random.default_rng(0)
x = np.concatenate([generator.uniform(-2, -0.7, 30), generator.uniform(0.6, 2, 30)])
y = np.sin(2.5 * x) + 0.1 * generator.standard_normal(60)
grid = np.linspace(-3, 3, 300)
post = lb.fit(lb.Model(lb.mlp(1, (20,), 1, seed=0)), (x, y))

figure = Figure(figsize=(7, 3.6), layout="constrained")
axes = figure.subplots()
axes.plot(grid, np.sin(2.5 * grid), "--", color="#D55E00", label="truth")
lb.plots.predictive_band(post, grid, data=(x, y), ax=axes)
figure.savefig("demo.png", dpi=130)
print("\nError bars on a problem with one input are in demo.png.")
