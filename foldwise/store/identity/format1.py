"""The migration of format 1's fingerprints, which knew objects by their repr, code by its text, and no data.

A stored value does not tell what it means. So it is matched with a config that format 1 would have described in just
that way, the run's saved one or else today's, and takes that config's meaning. Without a match it stays, and differs.
"""

import io
import os
import re
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property
from typing import Any

from foldwise.config.loading import load_quietly
from foldwise.config.options import OPTIONS, Config
from foldwise.config.plugins import imports_restored
from foldwise.core.errors import UsageError
from foldwise.core.files import digest, read_json
from foldwise.core.secrets import MASK, blanked, is_secret_name
from foldwise.store import sources
from foldwise.store.describe import describe_config
from foldwise.store.identity import MICRO_BATCHES_A_STEP, code_digests, settings_of
from foldwise.store.identity.changes import prediction_values
from foldwise.store.identity.code import source_meaning
from foldwise.store.identity.named_data import FILE_OPTIONS
from foldwise.store.identity.released_scripts import MEANINGS
from foldwise.store.identity.values import HASHED, TEST_DATA, last_name_of_path
from foldwise.store.records import Fingerprint, Manifest
from foldwise.store.run_folder import REPLACED, RunFolder
from foldwise.store.secrets import blank_secrets

_RELEASED_TEXTS = {"train.py": "#1703352fe93b25e1", "utils.py": "#cf6e66202e1297d6"}  # 0.1.0's


def with_all_prediction_values(folder: RunFolder, manifest: Manifest) -> Manifest:
    """Format 1 noted what `--train False` changed only in the saved config and source. This runs no code."""
    values = prediction_values(replace(manifest.parts, score={}, outputs={})) | manifest.predicted_with
    saved = _saved_config(folder)
    for key in values.keys() & manifest.parts.weights.keys():
        if key in saved and key not in FILE_OPTIONS and key != "mixed_precision":  # which is saved as it took effect
            values[key] = _as_stored(key, saved[key])
        elif key.endswith(".py") and (folder.source / key).is_file():
            text = sources.read_source(folder.source / key)
            if MASK not in text:
                values[key] = HASHED + digest(text)
    return replace(manifest, predicted_with=values)


def upgraded(folder: RunFolder, manifest: Manifest, today: Config | None = None) -> Manifest:
    """The manifest with its fingerprint in today's terms. It keeps its names: `id`, `fingerprint` and `stamp`."""
    if manifest.identity_format > 1:
        return manifest
    manifest = with_all_prediction_values(folder, manifest)
    translator = Translator(folder, manifest, today)
    old = manifest.parts
    left_out = translator.left_out(old.weights)
    parts = Fingerprint(
        weights=left_out | translator.translate(old.weights),
        score=translator.translate(old.score),
        outputs=translator.translate(old.outputs),
        this_fold=old.this_fold,
    )
    predicted_with = left_out | translator.test_data() | translator.translate(manifest.predicted_with)
    return replace(manifest, parts=parts, predicted_with=predicted_with, identity_format=2)


class _Reading:
    """A config in both formats' terms."""

    def __init__(self, cfg: Config) -> None:
        self.described = describe_config(cfg)
        parts = settings_of(cfg)
        self.meant = parts["weights"] | parts["score"] | parts["outputs"]
        self.code = code_digests(cfg, sources.sources_beside_values(cfg))


class Translator:
    """Puts stored values into today's terms, with the help of what one run saved."""

    def __init__(self, folder: RunFolder, manifest: Manifest | None, today: Config | None) -> None:
        self._folder = folder
        self._manifest = manifest
        self._today = today

    def translate(self, stored: dict[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in stored.items():
            if key.endswith(".py"):
                values |= self._code(key, value)
            elif key == MICRO_BATCHES_A_STEP or (key in OPTIONS and OPTIONS[key].kind is not Any):
                values[key] = value
            else:
                values |= self._setting(key, value)
        return values

    def left_out(self, stored: dict[str, Any]) -> dict[str, Any]:
        """What format 1 did not count: code that a config imports for its effect, and keys that it took for secrets."""
        if not self._readings:
            return {}
        values = dict(self._readings[0].code)
        for key, saved in _saved_config(self._folder).items():
            reading = self._readings[-1 if saved == MASK else 0]
            if key not in OPTIONS and key in reading.meant and (saved == MASK or not saved):
                values[key] = reading.meant[key]
        return {key: value for key, value in values.items() if key not in stored}

    def test_data(self) -> dict[str, Any]:
        if not self._readings:
            return {}
        return {key: value for key, value in self._readings[0].meant.items() if key.startswith(TEST_DATA)}

    def _setting(self, key: str, stored: Any) -> dict[str, Any]:
        for reading in self._readings:
            if key in reading.described and _is_described_by(stored, _as_stored(key, reading.described[key]), key):
                return {key: reading.meant[key]} if key in reading.meant else {}
        value = blanked(stored, key)
        if stored == MASK or (not value and is_secret_name(key)):
            return {}
        return {key: value}

    def _code(self, place: str, stored: str) -> dict[str, str]:
        if _RELEASED_TEXTS.get(place) == stored:
            return {}
        text = self._text_of(place, stored)
        if text is None:
            return {place: stored}
        meaning = source_meaning(text)
        if meaning in MEANINGS.get(place, ()):
            return {}
        return {place: HASHED + meaning}

    def _text_of(self, place: str, stored: str) -> str | None:
        folder = self._folder
        copies = [folder.source, *sorted((folder.path / REPLACED).glob(f"*/{folder.source.name}"))]
        if self._today:
            copies.append(self._today.project_dir)
        texts = [sources.read_source(copy / place) for copy in copies if (copy / place).is_file()]
        for text in texts:
            if stored in (HASHED + digest(text), HASHED + digest(blank_secrets(text))):
                return text
        if texts and MASK in texts[0]:  # a secret was hidden in the copy after its checksum was taken
            return texts[0]
        return None

    @cached_property
    def _readings(self) -> list[_Reading]:
        readings = []
        saved = _isolated(self._read_saved)
        if saved:
            readings.append(saved)
        if self._today:
            readings.append(_Reading(self._today))
        return readings

    def _read_saved(self) -> _Reading | None:
        if self._manifest is None:
            return None
        overrides = {key: value for key, value in self._manifest.overrides.items() if MASK not in str(value)}
        if self._today:  # loading a config sets it for the plug-ins
            overrides["table_encoding"] = self._today.table_encoding
        return _Reading(load_quietly(self._manifest.config, self._folder.source.absolute(), overrides))


def _saved_config(folder: RunFolder) -> dict[str, Any]:
    try:
        return read_json(folder.config)
    except (OSError, UsageError):  # it is in a bucket, or being written
        return {}


def _isolated(read: Callable[[], _Reading | None]) -> _Reading | None:
    """None if the saved config no longer loads: it may open a file that is gone."""
    environment = dict(os.environ)
    try:
        with imports_restored(), redirect_stdout(io.StringIO()):
            return read()
    except (Exception, SystemExit):
        return None
    finally:
        os.environ.clear()
        os.environ.update(environment)


def _as_stored(key: str, described: Any) -> Any:
    """Of an own key's absolute paths, format 1 kept the last names."""
    if key not in OPTIONS and isinstance(described, list):
        return [_as_stored(key, item) for item in described]
    if key not in OPTIONS and isinstance(described, str) and os.path.isabs(described):
        return last_name_of_path(described)
    return described


def _is_described_by(stored: Any, described: Any, key: str) -> bool:
    """More secrets are known today, and format 1 hid a password even inside a path."""
    if blanked(stored, key) == blanked(described, key):
        return True
    if not isinstance(stored, str) or not isinstance(described, str) or MASK not in stored:
        return False
    return re.fullmatch(".+".join(map(re.escape, stored.split(MASK))), described) is not None
