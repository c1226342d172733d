"""Views of the run's log, kept on rank 0 while the run is open."""

import time

from foldwise.config.options import Config
from foldwise.core.console import warn_if_not_saved
from foldwise.store.log import RunLog
from foldwise.store.run_folder import RunFolder
from foldwise.sync.history import write_history
from foldwise.sync.trackers import Job
from foldwise.sync.trackers.process import TrackerProcess, installed_trackers

_SECONDS_TO_WAIT_AFTER_A_STOP = 5


class Views:
    def __init__(self, cfg: Config, run: RunFolder, run_id: str, log: RunLog) -> None:
        self._log = log
        self._cfg, self._run, self._run_id = cfg, run, run_id
        self._unstarted = installed_trackers(cfg, run)
        self._trackers: list[TrackerProcess] = []
        log.before_next_step = self._start_trackers

    def _start_trackers(self) -> None:
        run, step = self._run, self._log.step
        while self._unstarted:
            name = self._unstarted.pop(0)
            with warn_if_not_saved(f"The log for {name}"):
                self._trackers.append(TrackerProcess(Job(name, str(run.path.absolute()), run.seed, self._run_id, step)))

    def close(self, failed: bool) -> None:
        """After the log's last line: before the result file is written, or when the run stops or fails."""
        seconds = self._cfg.tracker_wait_seconds
        if not failed:
            self._start_trackers()  # a run that took no step
        deadline = time.monotonic() + (min(seconds, _SECONDS_TO_WAIT_AFTER_A_STOP) if failed else seconds)
        for tracker in self._trackers:
            tracker.tell("failed" if failed else "finished")
        with warn_if_not_saved("The history"):
            write_history(self._cfg, self._run)
        for tracker in self._trackers:
            tracker.wait(deadline)
