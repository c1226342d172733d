"""The settings in which experiments differ."""

import json
from collections.abc import Sequence
from typing import Any

from foldwise.config.options import OPTIONS, as_list
from foldwise.store.describe import describe
from foldwise.workflow.experiments import Experiment

_FILE_OPTIONS = ("train_df", "val_df", "pretrained_weights")
_CHECKSUM_SHOWN = 7  # characters


def is_source_file(key: str) -> bool:
    return key.endswith(".py")


def differing_options(experiments: Sequence[Experiment]) -> list[dict[str, Any]]:
    """Each one's values of the options, own keys, tables and source files that bear on the OOF and are not alike."""
    settings = [_settings(experiment) for experiment in experiments]
    keys: dict[str, Any] = {}
    for own in settings:
        keys |= own

    differing: list[dict[str, Any]] = [{} for _ in experiments]
    for key in keys:
        default = None
        if key in OPTIONS:
            default = describe(OPTIONS[key].default)
        values = [own.get(key, default) for own in settings]
        if not _differ(key, values):
            continue
        if key in _FILE_OPTIONS:
            values = _file_names(experiments, key, checksums=values)
        for own, value in zip(differing, values, strict=True):
            own[key] = value
    return differing


def _settings(experiment: Experiment) -> dict[str, Any]:
    manifest = experiment.runs[0].manifest
    settings = {}
    for key, value in (manifest.parts.weights | manifest.predicted_with).items():
        if is_source_file(key):
            settings[key] = value[:_CHECKSUM_SHOWN]
        elif _bears_on_the_oof(key):
            settings[key] = value
    return settings


def _bears_on_the_oof(key: str) -> bool:
    if key not in OPTIONS or key == "final_weights":
        return True
    return key != "batch_size_val" and OPTIONS[key].affects != "outputs"


def _differ(key: str, values: list[Any]) -> bool:
    if is_source_file(key):  # that another model has other files is no news
        values = [value for value in values if value is not None]
    return any(value != values[0] for value in values)


def _file_names(experiments: Sequence[Experiment], key: str, checksums: list[Any]) -> list[str | None]:
    """Each one's files by name, and by checksum too where one name stands for different contents."""
    names = [", ".join(as_list(getattr(experiment.options, key))) or None for experiment in experiments]
    versions = {(name, json.dumps(own)) for name, own in zip(names, checksums, strict=True)}
    if len(versions) == len(set(names)):
        return names
    with_checksums = []
    for name, own in zip(names, checksums, strict=True):
        if name:
            name = " ".join([name, *(checksum[:_CHECKSUM_SHOWN] for checksum in own)])
        with_checksums.append(name)
    return with_checksums
