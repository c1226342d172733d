"""The kinds of values in a fingerprint, and when two of them mean the same."""

import os
import re
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

from foldwise.config.options import OPTIONS
from foldwise.store.describe import describe
from foldwise.store.identity.data_sample import DataSample

HASHED = "#"  # starts a checksum that stands for a file's content, or an object's state
DATA = "#data"  # the one key of a dict that holds a `DataSample`
# Not every command can see the parts whose names start so. They count where both sides have them.
IMPORT = "import "
TEST_DATA = "test data in "
_LONGEST_CHANGE_SHOWN = 80


def last_name(text: str) -> str:
    """An absolute path counts by its last name, so that a run can move to another machine. A number is no name."""
    if not os.path.isabs(text) or re.match(r"/[^/]*\s", text):  # a prompt may start with a slash too
        return text
    return last_name_of_path(text)


def last_name_of_path(path: str) -> str:
    parts = PurePath(path).parts
    names = [place for place, part in enumerate(parts) if not re.fullmatch(r"v?[\d.]+", part)]
    return "/".join(parts[max(names, default=0) :])


def is_data(value: Any) -> bool:
    return isinstance(value, dict) and DATA in value


def holds_data(value: Any) -> bool:
    if isinstance(value, dict):
        return is_data(value) or any(map(holds_data, value.values()))
    return isinstance(value, list) and any(map(holds_data, value))


def without_places(value: Any) -> Any:
    """What goes into a checksum: of data, only the files."""
    if is_data(value):
        return DataSample.from_json(value[DATA]).content
    if isinstance(value, dict):
        return {key: without_places(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_places(item) for item in value]
    return value


def without_files_written_since(value: Any, moment: float) -> Any:
    if is_data(value):
        return {DATA: DataSample.from_json(value[DATA]).without_files_written_since(moment).to_json()}
    if isinstance(value, dict):
        return {key: without_files_written_since(item, moment) for key, item in value.items()}
    if isinstance(value, list):
        return [without_files_written_since(item, moment) for item in value]
    return value


def differences(old: dict[str, Any], new: dict[str, Any], keys: Collection[str] | None = None) -> dict[str, str]:
    """A few words on each part that differs, by its name. Only on `keys`, if they are given."""
    if keys is None:
        keys = old.keys() | new.keys()
    found = {}
    for key in sorted(keys):
        default = None
        if key in OPTIONS:
            default = describe(OPTIONS[key].default)
        before, after = old.get(key, default), new.get(key, default)
        on_one_side = (key in old) != (key in new)
        if on_one_side and key.startswith((IMPORT, TEST_DATA)):
            continue
        if (on_one_side and key not in OPTIONS) or not mean_the_same(before, after):
            found[key] = _change_in_words(key, before, after)
    return found


def mean_the_same(old: Any, new: Any) -> bool:
    if is_data(old) and is_data(new):
        return DataSample.from_json(old[DATA]).is_same_data(DataSample.from_json(new[DATA]))
    if is_data(old) or is_data(new):  # on one side the files are not there, so only the name is left
        return _name_of(old) == _name_of(new)
    if old == new:
        return True
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(mean_the_same(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(mean_the_same, old, new))
    return False


def _name_of(value: Any) -> Any:
    if is_data(value):
        return value[DATA]["name"]
    return value


def _change_in_words(key: str, before: Any, after: Any) -> str:
    if key.startswith(IMPORT):
        return f"the module {key.removeprefix(IMPORT)} changed"
    if key.startswith(TEST_DATA):
        return f"the {key} changed"
    if is_data(before) and is_data(after):
        file = DataSample.from_json(before[DATA]).changed_file(DataSample.from_json(after[DATA]))
        if file:
            return f"the data in {key} changed ({file})"
        return f"the data in {key} changed"
    change = f"{_name_of(before)!r} -> {_name_of(after)!r}"
    if f"'{HASHED}" in change or len(change) > _LONGEST_CHANGE_SHOWN:
        return f"{key} changed"
    return f"{key} {change}"
