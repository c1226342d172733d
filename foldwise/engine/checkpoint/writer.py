"""Write files on a thread, while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWriter:
    """Runs jobs in their order. A job's failure is raised by the next `wait` or `check`."""

    def __init__(self, after_each: Callable[[], None]) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._after_each = after_each
        self._latest: Future[None] | None = None

    def submit(self, job: Callable[[], None]) -> None:
        self._latest = self._pool.submit(self._run, job, self._latest)

    def wait(self) -> None:
        latest = self._latest
        if latest:
            latest.exception()  # waits; if a signal interrupts that, the job is still there to wait for
            self._latest = None
            latest.result()

    def check(self) -> None:
        if self._latest and self._latest.done():
            self.wait()

    def _run(self, job: Callable[[], None], previous: Future[None] | None) -> None:
        if previous:
            previous.result()  # passes its failure on
        job()
        self._after_each()
