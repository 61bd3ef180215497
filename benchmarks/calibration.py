"""How often the default fit's 95% bands hold the truth, on known functions, beside scikit-learn's Gaussian process.

`python -m benchmarks.calibration held-out 20` runs a part.
"""

import warnings

import numpy as np
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import laplacebnn as lb
from benchmarks.measuring import chosen, print_header, print_row

ROWS = (20, 100, 500)
SEEDS = 10
NOISE = 0.1
TEST_ROWS = 400
#: By name, the number of inputs and a function of them on [-2, 2]. Only the first half helped to set the defaults.
FUNCTIONS = {
    "development": {
        "sine": (1, lambda a: np.sin(2 * a)),
        "wave": (1, lambda a: np.sin(5 * a)),
        "ripple": (1, lambda a: 0.8 * a + 0.3 * np.sin(8 * a)),
        "bump": (1, lambda a: np.exp(-4 * a**2)),
        "saddle": (2, lambda a, b: a * b / 2),
        "ridge": (3, lambda a, b, c: np.sin(a + b) + c**2 / 4),
        "additive": (5, lambda a, b, c, d, e: np.sin(2 * a) + np.tanh(b) + c / 2),
    },
    "held-out": {
        "cubic": (1, lambda a: a**3 / 4 - a / 2),
        "damped": (1, lambda a: np.exp(-a / 2) * np.cos(4 * a) / 2),
        "step": (1, lambda a: np.tanh(6 * (a - 0.5))),
        "kink": (1, lambda a: abs(a + 0.3)),
        "hill": (2, lambda a, b: 2 / (1 + a**2 + b**2)),
        "furrows": (2, lambda a, b: np.sin(2 * a) * np.cos(b)),
        "mixed": (4, lambda a, b, c, d: np.log1p(np.exp(2 * a)) / 2 + np.cos(b - c) / 2 - d / 4),
    },
}


def network(x, y, seed):
    """Return a function that gives the mean, the function's standard deviation and a new target's."""
    posterior = lb.fit(lb.Model(lb.mlp(x.shape[1], 20, 1, seed=seed)), (x, y), progress=False)

    def predict(x):
        predictive = posterior.predictive(x)
        moments = (predictive.mean, predictive.epistemic_variance.sqrt(), predictive.std)
        return (moment[:, 0].numpy() for moment in moments)

    return predict


def process(x, y, seed):
    kernel = ConstantKernel() * RBF(np.ones(x.shape[1])) + WhiteKernel(0.1)
    regressor = GaussianProcessRegressor(kernel, normalize_y=True, n_restarts_optimizer=1, random_state=seed)
    pipeline = make_pipeline(StandardScaler(), regressor).fit(x, y)
    noise = regressor.kernel_.k2.noise_level * y.var()

    def predict(x):
        mean, std = pipeline.predict(x, return_std=True)
        return mean, np.sqrt(np.maximum(std**2 - noise, 0)), std

    return predict


def scores(method, inputs, function, rows, seed):
    """Return the band's coverage of the function, a new target's log-likelihood, and the coverage beyond the data.

    The method sees each column and the target in units of their own. Beyond the data, one input lies 0.5 to 1.5
    outside [-2, 2].
    """
    random = np.random.default_rng([seed, rows])
    x_scale, y_scale = 10 ** random.uniform(-2, 2, inputs), 10 ** random.uniform(-2, 2)
    x_shift, y_shift = 30 * random.normal(size=inputs) * x_scale, 30 * random.normal() * y_scale
    x = random.uniform(-2, 2, (rows, inputs))
    y = function(*x.T) + NOISE * random.normal(size=rows)
    fitted = method(x_shift + x_scale * x, y_shift + y_scale * y, seed)

    def errors_and_stds(x):
        mean, *stds = fitted(x_shift + x_scale * x)
        return (mean - y_shift) / y_scale - function(*x.T), *(std / y_scale for std in stds)

    noise = NOISE * random.normal(size=TEST_ROWS)
    inside = random.uniform(x.min(0), x.max(0), (TEST_ROWS, inputs))
    error, band, std = errors_and_stds(inside)
    distance = random.choice([-1, 1], TEST_ROWS) * random.uniform(2.5, 3.5, TEST_ROWS)
    beyond = np.where(np.arange(inputs) == random.integers(inputs, size=(TEST_ROWS, 1)), distance[:, None], inside)
    far_error, _, far_std = errors_and_stds(beyond)
    log_likelihood = stats.norm.logpdf(error + noise, scale=std).mean()
    return np.mean(abs(error) < 1.96 * band), log_likelihood, np.mean(abs(far_error + noise) < 1.96 * far_std)


def cells(results):
    """Format scores [sizes, seeds, 3]: the band at each size and over all, the log-likelihood, and beyond the data."""
    band, log_likelihood, beyond = results.mean((0, 1))
    by_size = ", ".join(f"{share:.0%}" for share in results[..., 0].mean(1))
    return f"{band:.0%} ({by_size})", f"{log_likelihood:.2f}", f"{beyond:.0%}"


def main():
    warnings.simplefilter("ignore")
    halves, sizes, methods = chosen(FUNCTIONS, ROWS, ("network", "process"))
    methods = [{"network": network, "process": process}[name] for name in methods]
    measures = ("band", "log-likelihood", "beyond")
    print_header("function", "inputs", *(f"{method.__name__}: {name}" for method in methods for name in measures))
    for half in halves:
        results = []
        for name, (inputs, function) in FUNCTIONS[half].items():
            runs = [(method, rows, seed) for method in methods for rows in sizes for seed in range(SEEDS)]
            found = [scores(method, inputs, function, rows, seed) for method, rows, seed in runs]
            results.append(np.reshape(found, (len(methods), len(sizes), SEEDS, -1)))
            print_row(name, inputs, *(cell for own in results[-1] for cell in cells(own)))
        print_row(f"**{half}**", "", *(cell for own in np.mean(results, 0) for cell in cells(own)))


if __name__ == "__main__":
    main()
