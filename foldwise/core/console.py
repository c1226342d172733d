"""What a run says. Only rank 0 speaks."""

import logging
import os
import sys

from tqdm import tqdm

from foldwise.core.secrets import scrub


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") != "0":
            return
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        tqdm.write(scrub(("warning: " if warning else "") + record.getMessage()), file=stream)
        stream.flush()


logger = logging.getLogger("foldwise")
logger.addHandler(_AboveTheBar())
logger.setLevel(logging.INFO)
logger.propagate = False

say = logger.info
warn = logger.warning
