"""The process that works for a run."""

import signal

import psutil
import pytest

from foldwise.sync.chart import ChartProcess


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_follower_outlives_a_signal_that_comes_while_it_starts(number):
    before = set(psutil.Process().children())
    chart = ChartProcess()
    try:
        (follower,) = set(psutil.Process().children()) - before
        follower.send_signal(number)
        with pytest.raises(psutil.TimeoutExpired):
            follower.wait(1)
    finally:
        chart.kill()
