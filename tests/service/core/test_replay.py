"""The promotion rule against timing noise, recorded and made up."""

import random

import pytest
from helpers import shared
from replay import promotions, read

from kernelgate.trials.blocks import FEWEST_BLOCKS, is_behind, measure_until_plain


@pytest.mark.parametrize("kernel", ["copy-1gib", "gemm-4096", "gemm-512", "softmax-4096"])
def test_on_recorded_times(kernel):
    bursts = read(shared(f"data/timing/{kernel}.csv.gz"))
    assert promotions(bursts, 1.0, 3000) <= 3
    assert promotions(bursts, 1.05, 500) >= 450


def drifting(noise):
    """Launches that slow by a fifth as the card warms, with a hiccup now and then."""
    rng = random.Random(1)
    return [
        [(100 + i / 20) * rng.lognormvariate(0, noise) * (5 if rng.random() < 0.02 else 1) for i in range(400)]
        for _ in range(30)
    ]


def test_drift_and_hiccups_neither_make_a_gain_nor_hide_one():
    assert promotions(drifting(0.01), 1.0, 1000) == 0
    assert promotions(drifting(0.01), 1.05, 200) >= 180


def test_heavy_noise_and_few_blocks_promote_no_equal_pair():
    assert promotions(drifting(0.3), 1.0, 2000, FEWEST_BLOCKS) == 0


@pytest.mark.parametrize(("ratio", "count"), [(1.0, 40), (1.19, 40), (0.99, 12), (1.21, 12), (0.5, 12)])
def test_only_a_plain_gain_or_a_loss_in_every_block_ends_a_timing_early(ratio, count):
    def time_each(order):
        return [100 * ratio if side == "A" else 100 for side in order]

    assert len(measure_until_plain(time_each, 40, random.Random(0))) == count


@pytest.mark.parametrize(("ratio", "behind"), [(0.99, True), (1.0, False), (1.03, False)])
def test_only_a_challenger_that_has_lost_is_behind(ratio, behind):
    found = measure_until_plain(lambda order: [ratio if side == "A" else 1 for side in order], 40, random.Random(0))
    assert is_behind(found) == behind
