"""How a run ends: one message and the right exit status, however many ranks there are."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch

from foldwise.core.errors import FoldwiseError, Stopped
from foldwise.core.secrets import scrub_console
from foldwise.core.status import Failure, report_failure
from foldwise.engine.parallel import ranks
from foldwise.engine.process import stopping

_SECONDS_FOR_RANK_0_TO_SPEAK = 4
_SECONDS_FOR_RANK_0_TO_START = 15

unwinding = threading.Event()
before_sudden_exit: list[Callable[[], None]] = []


@contextmanager
def clean_exit() -> Iterator[None]:
    """Around the whole script. Tells a mistake in a line and a crash once, hides secrets, and ends all ranks."""
    scrub_console()
    stopping.listen()
    try:
        yield
        ranks.leave()
    except (Exception, Stopped) as error:
        begin_to_unwind()
        _end(error)


def begin_to_unwind() -> None:
    """From here on, nothing but a second Ctrl-C interrupts the saving of what there is."""
    stopping.defer(True)
    unwinding.set()


def end_with_peer() -> None:
    """Called on a thread when another rank has died. The main thread may be stuck in a collective for good."""
    if unwinding.wait(0.2):
        if not ranks.own_rank():  # it has files to finish
            return
        time.sleep(_SECONDS_FOR_RANK_0_TO_SPEAK)  # unwinding can wait for a GPU that waits for the dead rank
    for finish in before_sudden_exit:
        with suppress(Exception):
            finish()
    _exit_after_peer()


def _exit_after_peer() -> NoReturn:
    if os.environ.get("LOCAL_RANK") == "0":
        print(f"Stopped, since another rank has ended. {stopping.HOW_TO_GO_ON}", file=sys.stderr)
    _exit(Stopped.status if stopping.requested() else 1)


def _end(error: BaseException) -> NoReturn:
    status = getattr(error, "status", 1) if isinstance(error, FoldwiseError | Stopped) else 1
    if ranks.own_rank():
        # Rank 0 most likely has the same to say, and must not be ended before it has.
        patience = _SECONDS_FOR_RANK_0_TO_SPEAK if ranks.joined() else _SECONDS_FOR_RANK_0_TO_START
        if os.environ.get("LOCAL_RANK") == "0" and not ranks.joined():
            patience = 0
        ranks.peer_lost.wait(None if isinstance(error, stopping.StoppedTogether) else patience)
        if ranks.peer_lost.is_set() or stopping.requested():
            _exit(status) if os.environ.get("LOCAL_RANK") != "0" else _exit_after_peer()
    elif ranks.joined() and isinstance(error, RuntimeError) and "gloo" in str(error) and ranks.peer_lost.wait(2):
        _exit_after_peer()

    where = f"rank {ranks.own_rank()}: " if ranks.own_rank() else ""
    if isinstance(error, FoldwiseError | Stopped):
        message = " ".join([str(error), *getattr(error, "__notes__", [])])
        print(f"{where}{'' if isinstance(error, Stopped) else 'error: '}{message}", file=sys.stderr)
    else:
        message = f"{type(error).__name__}: {error}"
        print(where + "".join(traceback.format_exception(error)) + _advice(error), end="", file=sys.stderr)
    report_failure(Failure(status, message, type(error).__name__))
    _exit(status)


def _advice(error: BaseException) -> str:
    text = str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in text or "can't allocate" in text:
        return (
            "Out of memory. Lower batch_size and raise grad_accumulation to match, or turn on mixed_precision. "
            "In evaluation, lower batch_size_val or name fewer keep_outputs.\n"
        )
    if "Expected more than 1 value per channel" in text:
        return "BatchNorm cannot train on one item. Set drop_last to True, or (a stream) change batch_size.\n"
    return ""


def _exit(status: int) -> NoReturn:
    if not ranks.joined():
        raise SystemExit(status)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # tearing down a broken process group can hang
