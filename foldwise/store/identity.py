"""What makes two runs the same experiment."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from foldwise.config.loading import for_fold
from foldwise.config.options import OPTIONS, Config, as_list
from foldwise.core.files import sha256
from foldwise.core.secrets import MASK, blank_secrets, is_secret
from foldwise.store import sources
from foldwise.store.describe import describe, describe_config, digest

WINDOW = "ranks x grad_accumulation"
_FILES = ("train_df", "val_df", "test_df", "sample_submission", "pretrained_weights")
_HASHED = "#"  # marks a value that stands for a file's content
_A_SECRET = "0123456789abcdef"


@dataclass
class Fingerprint:
    """Named parts, sorted by what a change in one of them changes.

    An option at its default is left out, so that an option added later changes no stored fingerprint.
    """

    weights: dict[str, Any]
    score: dict[str, Any]
    outputs: dict[str, Any]
    this_fold: dict[str, Any]  # decides the weights too, but differs between the folds of one experiment

    @classmethod
    def of(cls, cfg: Config) -> "Fingerprint":
        parts: dict[str, dict[str, Any]] = {"weights": {}, "score": {}, "outputs": {}, "execution": {}}
        for key, value in (describe_config(cfg) | {"mixed_precision": cfg.amp_wanted}).items():
            if key not in OPTIONS:
                if value != MASK and (value or not is_secret(key, _A_SECRET)):  # set or not, a secret never counts
                    parts["weights"][key] = _without_folders(value)
            elif key in _FILES and value:
                parts[OPTIONS[key].affects][key] = [file_content(path) for path in as_list(getattr(cfg, key))]
            elif value != describe(OPTIONS[key].default):
                parts[OPTIONS[key].affects][key] = value
        parts["weights"][WINDOW] = cfg.world_size * cfg.grad_accumulation

        this_fold = {}
        if isinstance(cfg.pretrained_weights, list):  # the other folds' files may still be in the making
            parts["weights"]["pretrained_weights"] = [PurePath(path).name for path in cfg.pretrained_weights]
            this_fold["this fold's pretrained_weights"] = file_content(for_fold(cfg, "pretrained_weights") or "")
        for affects, files in (
            ("weights", sources.training_sources(cfg)),
            ("score", sources.scoring_sources(cfg)),
            ("outputs", sources.submission_sources(cfg)),
        ):
            for file in sorted(files):
                parts[affects][sources.place_of(cfg, file)] = _HASHED + digest(blank_secrets(sources.read_source(file)))
        return cls(parts["weights"], parts["score"], parts["outputs"], this_fold)

    def digest(self, with_score: bool) -> str:
        return digest([self.weights, self.score] if with_score else [self.weights])


def score_decides_weights(cfg: Config) -> bool:
    return bool(cfg.early_stopping) or cfg.final_weights == "best"


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """A few words on each part that differs, by its name."""
    found = {}
    for key in sorted(old.keys() | new.keys()):
        unset = describe(OPTIONS[key].default) if key in OPTIONS else None
        before, after = old.get(key, unset), new.get(key, unset)
        if before != after or (key not in OPTIONS and (key in old) != (key in new)):
            change = f"{before!r} -> {after!r}"
            found[key] = f"{key} changed" if f"'{_HASHED}" in change or len(change) > 80 else f"{key} {change}"
    return found


def file_content(path: str) -> str:
    file = Path(os.path.expanduser(path))
    return _HASHED + sha256(file)[:16] if file.is_file() else file.name


def _without_folders(value: Any) -> Any:
    """An absolute path counts by its last name, so that a run can move to another machine. A number is no name."""
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if not _is_absolute(value):
        return value
    parts = PurePath(value).parts
    named = max((place for place, part in enumerate(parts) if not re.fullmatch(r"v?[\d.]+", part)), default=0)
    return "/".join(parts[named:])


def _is_absolute(value: Any) -> bool:
    return isinstance(value, str) and os.path.isabs(value)


def absolute_paths(cfg: Config) -> dict[str, str]:
    """The user's own keys that count by their last name alone."""
    return {key: value for key, value in describe_config(cfg).items() if key not in OPTIONS and _is_absolute(value)}
