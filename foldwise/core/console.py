"""What a run says. Only rank 0 speaks."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from foldwise.core.secrets import scrub
from foldwise.core.status import report_notice


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") != "0":
            return
        text = scrub(record.getMessage())
        is_warning = record.levelno >= logging.WARNING
        if is_warning:
            tqdm.write(f"warning: {text}", file=sys.stderr)
            sys.stderr.flush()
        else:
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()
        if is_warning or getattr(record, "is_notice", False):
            with suppress(OSError):  # the console has it
                report_notice(text)


logger = logging.getLogger("foldwise")
logger.addHandler(_AboveTheBar())
logger.setLevel(logging.INFO)
logger.propagate = False

say = logger.info
warn = logger.warning


def notify(text: str) -> None:
    """Say something that is no warning, but that `cv` is to pass on from a job's console as it does warnings."""
    logger.info(text, extra={"is_notice": True})


@contextmanager
def warn_if_not_saved(what: str) -> Iterator[None]:
    """Around the saving of a picture or another extra, whose failure must not end the run."""
    try:
        yield
    except Exception as error:
        warn(f"{what} was not saved: {error}")
