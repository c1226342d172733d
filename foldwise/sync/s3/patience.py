"""Trying again, for as long as there is progress."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from foldwise.core.errors import UsageError
from foldwise.sync.s3.bucket import Bucket, BucketError, Refused
from foldwise.sync.s3.settings import Settings
from foldwise.sync.s3.snapshot import Changed

CHECK_SECONDS = 10
LEAST_WAIT = 2  # even with no patience, a request needs time to be answered

T = TypeVar("T")


class Unreachable(UsageError):
    """The endpoint failed from the first request on: a wrong address, or an outage."""


def pauses(longest: float) -> Iterator[float]:
    pause = 0.25
    while True:
        yield min(pause, longest)
        pause = min(2 * pause, longest)


def persist(bucket: Bucket, work: Callable[[], T], patience: float) -> T:
    """Do `work`, again after a failure, and raise BucketError once nothing has moved for `patience` seconds.

    The work has a thread of its own, so that a request which hangs cannot outlast the patience.
    """
    outcome: Future[T] = Future()
    over = threading.Event()
    cause = "the endpoint does not answer"

    def attempts() -> None:
        nonlocal cause
        for pause in pauses(longest=5):
            try:
                return outcome.set_result(work())
            except (BucketError, Changed, FileNotFoundError) as error:
                if isinstance(error, Refused):
                    return outcome.set_exception(error)
                cause = str(error)
            except BaseException as error:
                return outcome.set_exception(error)
            if over.wait(pause):
                return None

    bucket.abandoned = False
    bucket.progressed()
    thread = threading.Thread(target=attempts, name="s3-transfer", daemon=True)
    thread.start()
    try:
        while not outcome.done():
            left = bucket.last_progress + max(patience, LEAST_WAIT) - time.monotonic()
            if left <= 0:
                raise BucketError(cause)
            thread.join(min(left, 1))
        return outcome.result()
    finally:
        over.set()
        bucket.abandoned = not outcome.done()


def open_for_writing(settings: Settings) -> Bucket:
    """The bucket, once it is known to exist and to take writes with this key."""
    bucket = Bucket(settings)
    try:
        persist(bucket, bucket.check_writable, CHECK_SECONDS)
    except Refused as error:
        raise UsageError(f"Cannot write to {settings.url}: {error}.") from None
    except BucketError as error:
        raise Unreachable(f"Cannot reach {settings.url}: {error}. Check s3_endpoint_url and the network.") from None
    return bucket
