"""Open the Optuna storage that holds a sweep's study: a journal file, or a database."""

import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from foldwise.core.errors import UsageError, import_extra
from foldwise.core.secrets import remember, scrub

optuna = import_extra("optuna", "sweep")


def open_storage(location: str) -> Any:
    if "://" in location:
        return _open_database(location)
    journal = Path(location)
    if not _can_be_a_journal(journal):
        raise UsageError(f"The storage {location} is no Optuna journal file, and no URL such as sqlite:///sweeps.db.")
    backend = optuna.storages.journal.JournalFileBackend(str(journal), _RepairingJournalLock(journal))
    return optuna.storages.JournalStorage(backend)


def _open_database(url: str) -> Any:
    remember(url)  # it may hold a password
    try:
        return optuna.storages.get_storage(url)
    except Exception as error:  # each database driver has errors of its own
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UsageError(scrub(f"Cannot open the storage {url}: {cause}")) from None


def _can_be_a_journal(path: Path) -> bool:
    if path.is_dir() or not path.parent.is_dir():
        return False
    if not path.exists():
        return True
    with path.open("rb") as file:
        return file.read(1) in (b"", b"{")


class _RepairingJournalLock:
    """The journal's write lock. It dies with its process, and cuts off a line that a kill left half written."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._lock = FileLock(journal.with_name(f".{journal.name}.lock"))

    def acquire(self) -> bool:
        self._lock.acquire()
        self._cut_unfinished_line()
        return True

    def release(self) -> None:
        self._lock.release()

    def _cut_unfinished_line(self) -> None:
        with self._journal.open("rb+") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 1))
            if file.read(1) in (b"", b"\n"):
                return
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
