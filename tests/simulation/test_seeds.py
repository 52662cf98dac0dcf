import os
import subprocess
import sys

import pytest

from tests.simulation.seeds import world_of


@pytest.mark.parametrize(
    "first", [0, 20, 40, 60, *(pytest.param(it, marks=pytest.mark.slow) for it in range(80, 240, 20))]
)
def test_the_mirror_is_right_or_the_stream_says_that_it_is_not(first):
    for seed in range(first, first + 20):
        try:
            world_of(seed).run()
        except Exception as error:
            error.add_note(f"Watch it with: python -m tests.simulation --replay {seed}")
            raise


@pytest.mark.parametrize(
    "seed", [212, 1091, 1301, 2727, 3031, 4797, 4827, 5115, 5707, 5931, 6522, 16763, 26205, 31876, 39275]
)
def test_a_seed_that_once_failed(seed):
    assert world_of(seed).run()


def test_a_seed_replays_exactly_in_another_process():
    seeds = range(8)
    code = f"from tests.simulation.seeds import world_of; print(*(world_of(seed).run() for seed in {seeds}))"
    elsewhere = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True
    )
    assert elsewhere.split() == [world_of(seed).run() for seed in seeds]
    assert len(set(elsewhere.split())) == len(seeds)
