"""Means over seeds, and confidence intervals that cover the sampling variance of seeds and of validation images."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

RESAMPLE_COUNT = 400
UPPER_QUANTILE = 0.975
# Taking the narrower of two intervals loses as much coverage as the second one lacks: here, at most 1%.
PAIRED_QUANTILE = 0.995


class MeanStd(NamedTuple):
    mean: float
    deviation: float | None  # the sample standard deviation; None for a single value
    decimals: int

    @classmethod
    def from_values(cls, values: Iterable[float], decimals: int = 1) -> MeanStd:
        values = list(values)
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, decimals)


class Score(NamedTuple):
    """One run's metric on the validation images, and on each bootstrap resample of them."""

    value: float
    resampled: np.ndarray
    seed: int | None = None


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    covers_seeds: bool

    @property
    def includes_zero(self) -> bool:
        return self.low <= 0 <= self.high


def draw_resamples(image_count: int, resample_count: int = RESAMPLE_COUNT) -> np.ndarray:
    """Return the (resamples, images) number of draws of each image. The seed is fixed, so that models are paired."""
    return np.random.default_rng(0).multinomial(image_count, np.full(image_count, 1 / image_count), resample_count)


def estimate_difference(runs: Sequence[Score], baseline: Sequence[Score]) -> Difference:
    """Return the difference of the means with a 95% interval. The seed variance is pooled over both sides."""
    values = [np.array([run.value for run in side]) for side in (runs, baseline)]
    resampled = [np.array([run.resampled for run in side]) for side in (runs, baseline)]
    mean = float(values[0].mean() - values[1].mean())
    image_variance = float((resampled[0].mean(0) - resampled[1].mean(0)).var(ddof=1))
    if len(runs) == len(baseline) == 1:
        margin = float(ndtri(UPPER_QUANTILE) * np.sqrt(image_variance))
        return Difference(mean, mean - margin, mean + margin, covers_seeds=False)
    margin = _compute_margin(values, resampled, image_variance, UPPER_QUANTILE)
    if runs[0].seed is not None and [run.seed for run in runs] == [run.seed for run in baseline]:
        differences = [values[0] - values[1]], [resampled[0] - resampled[1]]
        margin = min(margin, _compute_margin(*differences, image_variance, PAIRED_QUANTILE))
    return Difference(mean, mean - margin, mean + margin, covers_seeds=True)


def _compute_margin(
    values: list[np.ndarray], resampled: list[np.ndarray], image_variance: float, quantile: float
) -> float:
    """Return the half-width. Each list has one array per independent group of runs, or one of paired differences."""
    degrees_of_freedom = sum(len(group) - 1 for group in values)

    def compute_seed_variance(groups: list[np.ndarray]) -> float:
        sum_of_squares = sum(((group - group.mean(0)) ** 2).sum(0).mean() for group in groups)
        return float(sum_of_squares / degrees_of_freedom * sum(1 / len(group) for group in groups))

    # The interaction of seed and image is part of both variances, and must count only once.
    interaction = compute_seed_variance([group - group.mean(1, keepdims=True) for group in resampled])
    image_margin = ndtri(quantile) * np.sqrt(max(image_variance - interaction, 0))
    return float(np.hypot(stdtrit(degrees_of_freedom, quantile) * np.sqrt(compute_seed_variance(values)), image_margin))
