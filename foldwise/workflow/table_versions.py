"""Which version of a table a score or a prediction was made with, and whether the file is still that one."""

import functools
import os
from collections.abc import Iterable

from foldwise.config.options import Config, as_list
from foldwise.store.identity import file_content
from foldwise.store.runs import StoredRun


def labels_key(cfg: Config) -> str:
    """The option that names the table with the true targets."""
    if cfg.val_df:
        return "val_df"
    return "train_df"


def current_version(cfg: Config, key: str) -> list[str] | None:
    """A checksum of each file that an option names, as in a manifest. None if there is none, or one is not here."""
    paths = [os.path.abspath(os.path.expanduser(path)) for path in as_list(getattr(cfg, key))]
    if not paths or not all(os.path.isfile(path) for path in paths):
        return None
    checksums = []
    for path in paths:
        stat = os.stat(path)
        checksums.append(_checksum(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)))
    return checksums


def changed_since(runs: Iterable[StoredRun], cfg: Config, key: str) -> str | None:
    """The table's name, if it is here and is no longer what one of these runs read."""
    now = current_version(cfg, key)
    if now is None:
        return None
    for run in runs:
        then = (run.manifest.parts.weights | run.manifest.predicted_with).get(key)
        if then and then != now:
            return table_name(cfg, key)
    return None


def table_name(cfg: Config, key: str) -> str:
    return ", ".join(map(str, as_list(getattr(cfg, key))))


@functools.lru_cache(maxsize=256)
def _checksum(path: str, file_state: tuple[int, ...]) -> str:
    """Hundreds of experiments may share one large table."""
    return file_content(path)
