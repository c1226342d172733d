"""What makes two runs the same experiment."""

import os
import re
from pathlib import Path, PurePath
from typing import Any

from foldwise.config.loading import for_fold
from foldwise.config.options import OPTIONS, Config, as_list
from foldwise.core.files import digest, sha256
from foldwise.core.secrets import MASK, is_secret_name
from foldwise.store import sources
from foldwise.store.describe import describe, describe_config
from foldwise.store.records import Fingerprint
from foldwise.store.secrets import blank_secrets

MICRO_BATCHES_A_STEP = "ranks x grad_accumulation"
FILE_OPTIONS = ("train_df", "val_df", "test_df", "sample_submission", "pretrained_weights")
_HASHED = "#"  # marks a value that stands for a file's content
_LONGEST_CHANGE_SHOWN = 80


def fingerprint_of(cfg: Config) -> Fingerprint:
    """An option at its default is left out, so that an option added later changes no stored fingerprint."""
    parts: dict[str, dict[str, Any]] = {"weights": {}, "score": {}, "outputs": {}, "execution": {}}
    values = describe_config(cfg) | {"mixed_precision": cfg.amp_wanted}
    for key, value in values.items():
        if key not in OPTIONS:
            if not _is_a_secret_set_or_not(key, value):
                parts["weights"][key] = _without_folders(value)
        elif key in FILE_OPTIONS and value:
            parts[OPTIONS[key].affects][key] = [file_content(path) for path in as_list(getattr(cfg, key))]
        elif value != describe(OPTIONS[key].default):
            parts[OPTIONS[key].affects][key] = value
    parts["weights"][MICRO_BATCHES_A_STEP] = cfg.world_size * cfg.grad_accumulation

    this_fold = {}
    if isinstance(cfg.pretrained_weights, list):  # the other folds' files may still be in the making
        parts["weights"]["pretrained_weights"] = [PurePath(path).name for path in cfg.pretrained_weights]
        this_fold["this fold's pretrained_weights"] = file_content(for_fold(cfg, "pretrained_weights") or "")

    return Fingerprint(
        weights=parts["weights"] | _code_digests(cfg, sources.training_sources(cfg)),
        score=parts["score"] | _code_digests(cfg, sources.scoring_sources(cfg)),
        outputs=parts["outputs"] | _code_digests(cfg, sources.submission_sources(cfg)),
        this_fold=this_fold,
    )


def score_decides_weights(cfg: Config) -> bool:
    return bool(cfg.early_stopping) or cfg.final_weights == "best"


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """A few words on each part that differs, by its name."""
    found = {}
    for key in sorted(old.keys() | new.keys()):
        if key in OPTIONS:
            default = describe(OPTIONS[key].default)
            before, after = old.get(key, default), new.get(key, default)
            differs = before != after
        else:
            before, after = old.get(key), new.get(key)
            differs = before != after or (key in old) != (key in new)
        if differs:
            found[key] = _change_in_words(key, before, after)
    return found


def file_content(path: str) -> str:
    file = Path(os.path.expanduser(path))
    if not file.is_file():
        return file.name
    return _HASHED + sha256(file)[:16]


def absolute_paths(cfg: Config) -> dict[str, str]:
    """The user's own keys that count by their last name alone."""
    return {key: value for key, value in describe_config(cfg).items() if key not in OPTIONS and _is_absolute(value)}


def _is_a_secret_set_or_not(key: str, value: Any) -> bool:
    return value == MASK or (not value and is_secret_name(key))


def _code_digests(cfg: Config, files: set[Path]) -> dict[str, str]:
    digests = {}
    for file in sorted(files):
        code = blank_secrets(sources.read_source(file))
        digests[sources.place_of(cfg, file)] = _HASHED + digest(code)
    return digests


def _change_in_words(key: str, before: Any, after: Any) -> str:
    change = f"{before!r} -> {after!r}"
    if f"'{_HASHED}" in change or len(change) > _LONGEST_CHANGE_SHOWN:
        return f"{key} changed"
    return f"{key} {change}"


def _without_folders(value: Any) -> Any:
    """An absolute path counts by its last name, so that a run can move to another machine. A number is no name."""
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if not _is_absolute(value):
        return value
    parts = PurePath(value).parts
    names = [place for place, part in enumerate(parts) if not re.fullmatch(r"v?[\d.]+", part)]
    return "/".join(parts[max(names, default=0) :])


def _is_absolute(value: Any) -> bool:
    return isinstance(value, str) and os.path.isabs(value)
