"""Send SIGKILL at 100 random moments, across runs on one and two ranks that upload to a local S3 server.

Every run must end with its undisturbed twin's weights, best checkpoint, predictions and log, bit for bit,
and with the bucket equal to the disk. It uses the tests' fixtures:

    python -m pytest -s -p conftest benchmarks/kills.py
"""

import itertools
import random
import shutil
from collections import Counter
from typing import Any

from killing import kill_until_finished, run_twin
from s3_server import Store, s3_client, store_fixture  # noqa: F401

KILLS = 100


def test_kills(project: Any, store: Store) -> None:
    rng, total, runs = random.Random(0), Counter[str](), Counter[int]()
    seconds = {ranks: run_twin(project, ranks) for ranks in (1, 2)}
    for ranks in itertools.cycle((1, 2)):
        most = KILLS - total["kills"]
        if not most:
            break
        total += kill_until_finished(project, Store(store.client), ranks, 0.6 * seconds[ranks], rng, min(most, 12))
        runs[ranks] += 1
        shutil.rmtree(project / "output/exp")
        print(f"{dict(total)}; runs by ranks, all identical to their twins: {dict(runs)}", flush=True)
