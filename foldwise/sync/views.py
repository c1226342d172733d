"""Views of the run's log, kept on rank 0 while the run is open: the trackers and the history."""

import time

from foldwise.config.options import Config
from foldwise.core.console import warn_if_not_saved
from foldwise.core.files import atomic
from foldwise.core.tables import write_table
from foldwise.store.curves import read_curves
from foldwise.store.log import RunLog
from foldwise.store.run_folder import RunFolder
from foldwise.sync.chart import ChartProcess
from foldwise.sync.history import has_history, history_chart, history_table
from foldwise.sync.trackers.process import TrackerProcess, choose_trackers

_SECONDS_TO_WAIT_AFTER_A_STOP = 5
_SECONDS_TO_DRAW = 60


class Views:
    """Their processes start early, so that they have imported their libraries by the time that they are needed."""

    def __init__(self, cfg: Config, run: RunFolder, run_id: str, log: RunLog) -> None:
        self._cfg = cfg
        self._run = run
        self._run_id = run_id
        self._log = log
        self._trackers: list[TrackerProcess] = []
        self._trackers_have_begun = False
        self._chart_process: ChartProcess | None = None
        for name in choose_trackers(cfg, run):
            with warn_if_not_saved(f"The log for {name}"):
                self._trackers.append(TrackerProcess(name, run))
        log.before_next_step = self._begin_trackers

    def close(self, failed: bool) -> None:
        """After the log's last line: before the result file is written, or when the run stops or fails."""
        seconds_for_trackers = self._cfg.tracker_wait_seconds
        seconds_to_draw = _SECONDS_TO_DRAW
        if failed:
            seconds_for_trackers = min(seconds_for_trackers, _SECONDS_TO_WAIT_AFTER_A_STOP)
            seconds_to_draw = _SECONDS_TO_WAIT_AFTER_A_STOP
        else:
            self._begin_trackers()  # a run that took no step
        deadline = time.monotonic() + seconds_for_trackers
        try:
            for tracker in self._trackers:
                tracker.end(finished=not failed)
            with warn_if_not_saved("The history"):
                self._write_history(seconds_to_draw)
            if self._trackers_have_begun:
                for tracker in self._trackers:
                    tracker.wait(deadline)
        finally:
            for tracker in self._trackers:
                tracker.kill()
            if self._chart_process:
                self._chart_process.kill()

    def _begin_trackers(self) -> None:
        if not self._trackers_have_begun:
            self._trackers_have_begun = True
            for tracker in self._trackers:
                tracker.begin(self._run_id, self._log.step)
            self._log.before_next_step = self._start_chart  # not sooner, or it would hold up the first update

    def _start_chart(self) -> None:
        if self._chart_process is None:
            with warn_if_not_saved("The history"):
                self._chart_process = ChartProcess()

    def _write_history(self, seconds_to_draw: float) -> None:
        curves = read_curves(self._run.log)
        if not has_history(curves):
            return
        write_table(history_table(self._cfg, curves), self._run.file("history", ".csv"), for_spreadsheet=True)
        self._start_chart()
        if self._chart_process:
            png = self._chart_process.draw(history_chart(self._cfg, self._run, curves), seconds_to_draw)
            with atomic(self._run.file("history", ".png")) as partial:
                partial.write_bytes(png)
