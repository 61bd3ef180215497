"""From a data frame in its own units to predictions with error bars, and a saved model."""

from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import laplacebnn as lb

table, progression = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
train, test, y_train, y_test = train_test_split(table, progression, random_state=0)

model = lb.BayesianMLPRegressor(random_state=0).fit(train, y_train)
mean, std = model.predict(test, return_std=True)
print(f"first patient: {mean[0]:.0f} +- {std[0]:.0f}, and in fact {y_test.iloc[0]:.0f}")

lower, upper = model.predict_interval(test, 0.95)
print(f"coverage of the 95% interval: {((lower < y_test) & (y_test < upper)).mean():.2f}")
print("most relevant:", *sorted(model.relevance_, key=model.relevance_.get, reverse=True)[:4])

lb.save(model, "diabetes.safetensors")
print(f"R^2 after loading: {lb.load('diabetes.safetensors').score(test, y_test):.2f}")
