"""The short form of benchmarks/kills.py."""

import random

import pytest

from killing import kill_until_finished, run_twin
from s3_server import s3_client, store_fixture  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigkill_at_random_moments_changes_no_bit(project, store, ranks):
    seconds = run_twin(project, ranks)
    kills = kill_until_finished(project, store, ranks, 0.4 * seconds, random.Random(ranks), most=4)
    assert kills["states resumed"] > 0
