import numpy as np
import pytest

from posenet.experiments.statistics import Score, draw_resamples, estimate_difference

IMAGE_COUNT, TRIAL_COUNT = 100, 1500
DRAWS = draw_resamples(IMAGE_COUNT, 200) / IMAGE_COUNT


def simulate_difference(rng, seeds, seed_noise, variant_noise, run_noise, gain=0.0, paired_noise=0.0):
    """Return the Difference of per-image scores with random effects of image, variant, seed and run."""
    difficulty = rng.normal(0, 20, IMAGE_COUNT)
    paired = rng.normal(0, paired_noise, (max(seeds), 1)) if paired_noise else np.zeros((max(seeds), 1))

    def simulate_runs(count, offset):
        by_image = difficulty + offset + rng.normal(0, variant_noise, IMAGE_COUNT)
        by_run = by_image + rng.normal(0, seed_noise, (count, 1)) + rng.normal(0, run_noise, (count, IMAGE_COUNT))
        return [Score(scores.mean(), DRAWS @ scores, seed) for seed, scores in enumerate(by_run + paired[:count])]

    return estimate_difference(simulate_runs(seeds[0], gain), simulate_runs(seeds[1], 0))


@pytest.mark.parametrize("seeds", [(3, 3), (1, 3), (5, 5)])
@pytest.mark.parametrize(
    "noise", [(1, 0, 0), (0, 10, 0), (0, 0, 10), (0.5, 5, 5)], ids=["seeds", "images", "runs", "all"]
)
def test_interval_coverage_is_near_95_percent_without_a_true_difference(seeds, noise):
    rng = np.random.default_rng(0)
    coverage = np.mean([simulate_difference(rng, seeds, *noise).includes_zero for _ in range(TRIAL_COUNT)])
    assert 0.93 <= coverage <= 0.98


@pytest.mark.parametrize("seeds", [(3, 3), (5, 5)])
def test_paired_seeds_narrow_the_interval_and_keep_its_coverage(seeds):
    rng = np.random.default_rng(0)
    intervals = [simulate_difference(rng, seeds, 0.2, 1, 1, paired_noise=4) for _ in range(TRIAL_COUNT)]
    assert np.mean([interval.includes_zero for interval in intervals]) >= 0.95
    unpaired_margin = 2 * 4 * np.sqrt(2 / seeds[0])  # a lower bound
    assert np.median([interval.high - interval.mean for interval in intervals]) < unpaired_margin / 3


def test_interval_excludes_zero_for_a_true_gain():
    rng = np.random.default_rng(0)
    assert np.mean([simulate_difference(rng, (3, 3), 0.5, 5, 5, gain=5).low > 0 for _ in range(200)]) > 0.9


def test_interval_of_single_runs_does_not_cover_seeds():
    assert not simulate_difference(np.random.default_rng(0), (1, 1), 1, 5, 5).covers_seeds
