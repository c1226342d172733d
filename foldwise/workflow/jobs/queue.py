"""Run jobs in order on a machine's slots, and try those that crash again."""

import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from foldwise.workflow.jobs.devices import Slot
from foldwise.workflow.jobs.launch import POLL_SECONDS, Job, stop_on_exit

AnyJob = TypeVar("AnyJob", bound=Job)


def run_jobs(
    jobs: Sequence[AnyJob],
    slots: Sequence[Slot],
    retries: int = 0,
    pause: float = 10.0,
    ended: Callable[[AnyJob, float | None], None] = lambda job, retry_in: None,
    tick: Callable[[], None] = lambda: None,
) -> None:
    """Run the jobs in order, one to a slot. A crash is tried again after `pause` seconds, doubled each time.

    A mistake or a stop ends the queue, since the other jobs would meet it too: those that run may finish.
    `ended` is called after each attempt, with the seconds until the next if there is one. `tick` is called all along.
    """
    queue = _Queue(jobs, slots)
    with stop_on_exit(jobs):
        while queue.running or queue.waiting:
            for job in queue.take_ended():
                retry_in = None
                if job.crashed and job.attempts <= retries:
                    retry_in = pause * 2 ** (job.attempts - 1)
                    queue.add(job, delay=retry_in)
                if job.ends_queue:
                    queue.close()
                ended(job, retry_in)
            queue.start_due()
            tick()
            time.sleep(POLL_SECONDS)


class _Queue(Generic[AnyJob]):
    def __init__(self, jobs: Sequence[AnyJob], slots: Sequence[Slot]) -> None:
        self.waiting = dict.fromkeys(jobs, 0.0)  # the time from which each may start
        self.running: dict[int, AnyJob] = {}  # by the index of the slot
        self._slots = slots
        self._closed = False

    def add(self, job: AnyJob, delay: float) -> None:
        if not self._closed:
            self.waiting[job] = time.monotonic() + delay

    def close(self) -> None:
        """Start no more jobs."""
        self._closed = True
        self.waiting.clear()

    def take_ended(self) -> list[AnyJob]:
        ended = [index for index, job in self.running.items() if not job.running]
        return [self.running.pop(index) for index in ended]

    def start_due(self) -> None:
        free = [index for index in range(len(self._slots)) if index not in self.running]
        due = [job for job, start in self.waiting.items() if start <= time.monotonic()]
        while free and due:
            job = due.pop(0)
            del self.waiting[job]
            if job.claim():
                index = free.pop(0)
                job.start(self._slots[index])
                self.running[index] = job
