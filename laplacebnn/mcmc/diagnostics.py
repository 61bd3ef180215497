"""Rank-normalised split R-hat and effective sample size (Vehtari et al. 2021), of draws [chains, n, P]."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

#: The most numbers on which a statistic works at once.
CHUNK_NUMEL = 2**20


def r_hat(draws: Tensor) -> Tensor:
    """Return each coordinate's R-hat [P]: the larger of the values for its location and for its spread."""
    return _on_split_chains(_r_hat, draws)


def effective_size(draws: Tensor) -> Tensor:
    """Return each coordinate's effective sample size [P] for the bulk of the distribution."""
    return _on_split_chains(_effective_size, draws)


def folded_effective_size(draws: Tensor) -> Tensor:
    """Return each coordinate's effective sample size [P] for its spread. Under HMC this is the smaller of the two."""
    return _on_split_chains(lambda chains: _effective_size(_fold(chains)), draws)


def _on_split_chains(statistic: Callable[[Tensor], Tensor], draws: Tensor) -> Tensor:
    """Apply `statistic` to the split chains, a few coordinates at a time."""
    coordinates = max(1, CHUNK_NUMEL // draws.shape[:2].numel())
    return torch.cat([statistic(_split_chains(chunk)) for chunk in draws.split(coordinates, 2)])


def _split_chains(draws: Tensor) -> Tensor:
    """Return the two halves of each chain as separate chains, [2 chains, n / 2, P]."""
    half = draws.shape[1] // 2
    return torch.cat([draws[:, :half], draws[:, -half:]]).double()


def _rank_normalise(draws: Tensor) -> Tensor:
    """Replace each draw by the normal quantile of its rank. Ties, which rejections make, share their mean rank."""
    rows = draws.flatten(0, 1).T.contiguous()
    ordered = rows.sort().values
    n_below = torch.searchsorted(ordered, rows)
    n_up_to = torch.searchsorted(ordered, rows, right=True)
    ranks = (n_below + n_up_to + 1).to(rows) / 2
    return torch.special.ndtri((ranks - 3 / 8) / (rows.shape[1] + 1 / 4)).T.reshape(draws.shape)


def _fold(draws: Tensor) -> Tensor:
    """Replace each of an even number of draws by its distance from the median."""
    ordered = draws.flatten(0, 1).sort(0).values
    middle = len(ordered) // 2
    median = (ordered[middle - 1] + ordered[middle]) / 2
    return (draws - median).abs()


def _variances(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean variance within the chains [P], and the estimate of the total variance [P]."""
    within = draws.var(1).mean(0)
    between = draws.mean(1).var(0)
    return within, within * (1 - 1 / draws.shape[1]) + between


def _variance_ratio(draws: Tensor) -> Tensor:
    within, total = _variances(_rank_normalise(draws))
    return total / within


def _r_hat(draws: Tensor) -> Tensor:
    ratio = torch.maximum(_variance_ratio(draws), _variance_ratio(_fold(draws)))
    return ratio.sqrt().nan_to_num(math.inf, math.inf)


def _effective_size(draws: Tensor) -> Tensor:
    scores = _rank_normalise(draws)
    chains, length = scores.shape[:2]
    within, total = _variances(scores)
    power = torch.fft.rfft(scores - scores.mean(1, keepdim=True), 2 * length, dim=1).abs().square().mean(0)
    autocovariance = torch.fft.irfft(power, 2 * length, dim=0)[:length] / length
    autocorrelation = 1 - (within - autocovariance) / total
    autocorrelation[0] = 1
    # Geyer's initial monotone sequence: sums of neighbouring lags, made non-increasing and cut off at zero.
    pair_sums = autocorrelation[: length // 2 * 2].unflatten(0, (-1, 2)).sum(1)
    pair_sums = pair_sums.cummin(0).values.clamp(min=0)
    correlation_time = (2 * pair_sums.sum(0) - 1).clamp(min=1 / math.log10(chains * length))
    return (chains * length / correlation_time).nan_to_num(1.0)
