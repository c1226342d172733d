"""Start train.py as jobs: from a frozen copy of the source, each on its own devices, and stopped cleanly."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from foldwise.config.loading import OVERRIDES_FILE
from foldwise.core.errors import FoldwiseError, RunBusy, Stopped, UploadIncomplete, UsageError
from foldwise.core.status import NOTICES_FILE, STATUS_FILE, Failure, read_failure, read_notices
from foldwise.workflow.jobs.devices import Slot
from foldwise.workflow.jobs.project import ProjectSpec
from foldwise.workflow.jobs.scratch import lifeline, private_folder

_SECONDS_TO_END_AT_ONCE = 35  # torchrun gives its ranks 30
_PACKAGE_HOME = Path(__file__).parents[3]


class Job:
    """One run of train.py. Its console goes to the file `log`, or to ours if there is none."""

    def __init__(
        self,
        source: ProjectSpec,
        overrides: Mapping[str, Any] | None = None,
        log: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.source, self.overrides, self.log, self.env = source, dict(overrides or {}), log, dict(env or {})
        self.status: int | None = None  # train.py's exit status, also under torchrun
        self.message = ""  # the cause of a failure
        self.failure: Failure | None = None  # as train.py reported it
        self.notices: list[str] = []  # what the latest attempt said that the user must not miss
        self.attempts = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0
        self._cleanup = ExitStack()

    def wanted(self) -> bool:
        """Asked by `run_jobs` just before each start. A subclass may pass."""
        return True

    def start(self, slot: Slot | None = None) -> "Job":
        slot = slot or Slot()
        overrides = {**self.source.overrides, **self.overrides} | ({"gpu": 0} if slot.gpus else {})
        text = json.dumps(overrides | ({"disable_tqdm": True} if self.log else {}), default=_plain)
        self._private = self._cleanup.enter_context(private_folder("job"))  # overrides may hold secrets
        (self._private / "overrides.json").write_text(text, encoding="utf-8")
        files = {OVERRIDES_FILE: self._private / "overrides.json", STATUS_FILE: self._private / "status.json"}
        files[NOTICES_FILE] = self._private / "notices.jsonl"
        environment = os.environ | slot.environment() | self.env | {name: str(file) for name, file in files.items()}
        environment["PYTHONUNBUFFERED"] = "1"
        if (_PACKAGE_HOME / "train.py").is_file():  # a clone or a standalone folder, where nothing need be installed
            environment["PYTHONPATH"] = os.pathsep.join(
                filter(None, [environment.get("PYTHONPATH"), str(_PACKAGE_HOME)])
            )
        command = [sys.executable, *slot.launcher(), str(self.source.folder / "train.py"), "-C", self.source.config]
        self.status, self.message, self.attempts = None, "", self.attempts + 1
        with self._open_log() as output:
            # In a session of its own, so that a Ctrl-C reaches it once, through `stop_jobs`.
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                pass_fds=[lifeline()[1]],
            )
        return self

    @contextmanager
    def _open_log(self) -> Iterator[Any]:
        if self.log is None:
            yield None
            return
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as file:
            self._log_start = file.tell()
            yield file

    def poll(self) -> int | None:
        """The exit status, or None while it runs."""
        if self._process and (code := self._process.poll()) is not None:
            self._process = None
            self.failure = read_failure(self._private / "status.json") if code else None
            self.notices = read_notices(self._private / "notices.jsonl")
            self._cleanup.close()
            self.status = code
            if self.failure:
                self.status, self.message = self.failure.status, self.failure.message
            elif code < 0:
                self.message = f"killed by signal {-code}"
            elif code:
                self.message = self.output().strip().rpartition("\n")[2] or f"exit status {code}"
        return self.status

    @property
    def running(self) -> bool:
        return self.poll() is None and self._process is not None

    def wait(self) -> int | None:
        """Wait for the end. Ctrl-C stops the job before it passes on."""
        with stopping([self]):
            _wait_for([self])
        return self.status

    def stop(self) -> None:
        """Have it save and end, and wait until it has."""
        stop_jobs([self])

    def send(self, number: int) -> None:
        if self.running and self._process:
            self._process.send_signal(number)

    def output(self) -> str:
        """What the latest attempt has written to `log`."""
        if self.log is None or not self.log.exists():
            return ""
        with self.log.open("rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")

    @property
    def found_run_busy(self) -> bool:
        return self.failure is not None and self.failure.is_a(RunBusy)

    @property
    def crashed(self) -> bool:
        """Whether it failed in a way that another try may mend."""
        return self.status not in (None, 0, UsageError.status, Stopped.status)

    def check(self) -> None:
        """Raise the job's failure, if it failed, as an error with the same meaning."""
        if self.status == UsageError.status:
            raise UsageError(self.message)
        if self.status:
            error = FoldwiseError(self.message + (f"\nIts console output is in {self.log}." if self.log else ""))
            error.status = self.status if self.status in (UploadIncomplete.status, Stopped.status) else 1
            raise error


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UsageError(f"An override cannot be a {type(value).__name__}. Set it in a config file.")


def _wait_for(jobs: Sequence[Job], seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while any(job.running for job in jobs) and time.monotonic() < deadline:
        time.sleep(0.05)


def stop_jobs(jobs: Iterable[Job]) -> None:
    """Have the jobs save and end, and wait for them. A Ctrl-C meanwhile ends them at once."""
    running = [job for job in jobs if job.running]
    try:
        for job in running:
            job.send(signal.SIGTERM)
        _wait_for(running)
    except KeyboardInterrupt:
        for job in running:
            job.send(signal.SIGINT)
        with suppress(KeyboardInterrupt):
            _wait_for(running, _SECONDS_TO_END_AT_ONCE)
        for job in running:
            job.send(signal.SIGKILL)
        _wait_for(running)
        raise


@contextmanager
def stopping(jobs: Sequence[Job]) -> Iterator[None]:
    """No job of the list, which may grow, outlives this block. SIGTERM and a closed terminal count as Ctrl-C."""
    before: dict[signal.Signals, Any] = {}

    def interrupt(*_: Any) -> None:
        for number in before:
            signal.signal(number, lambda *_: None)  # schedulers repeat theirs, which must not cut the saving short
        raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup, for one, has other wishes
                before[number] = signal.signal(number, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        if any(job.running for job in jobs):
            with suppress(OSError):
                print("\nThe jobs are saving. Another Ctrl-C stops them at once.", file=sys.stderr)
        raise
    finally:
        try:
            stop_jobs(jobs)
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def run_jobs(
    jobs: Sequence[Job],
    slots: Sequence[Slot],
    retries: int = 0,
    pause: float = 10.0,
    ended: Callable[[Job, float | None], None] = lambda job, again_in: None,
    tick: Callable[[], None] = lambda: None,
) -> None:
    """Run the jobs in order, one to a slot. A crash is tried again after `pause` seconds, doubled each time.

    A mistake or a stop ends the queue, since the other jobs would meet it too: those that run may finish.
    `ended` hears of each attempt's end, with the seconds until the next if there is one.
    """
    waiting = dict.fromkeys(jobs, 0.0)  # when each may start
    running: dict[int, Job] = {}
    given_up = False
    with stopping(jobs):
        while running or (waiting and not given_up):
            for place, job in list(running.items()):
                if job.poll() is not None:
                    del running[place]
                    again_in = pause * 2 ** (job.attempts - 1) if job.crashed and job.attempts <= retries else None
                    ended(job, again_in)
                    if again_in is not None:
                        waiting[job] = time.monotonic() + again_in
                    given_up |= job.status in (UsageError.status, Stopped.status)
            due = (job for job, start in list(waiting.items()) if start <= time.monotonic())
            free = [] if given_up else [place for place in range(len(slots)) if place not in running]
            while free and (next_job := next(due, None)):
                del waiting[next_job]
                if next_job.wanted():
                    place = free.pop(0)
                    running[place] = next_job.start(slots[place])
            tick()
            time.sleep(0.05)
