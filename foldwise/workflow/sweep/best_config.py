"""Write a sweep's best settings as a config file."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foldwise.config.options import Config
from foldwise.core.files import write_text
from foldwise.store.secrets import scrub_source
from foldwise.store.sources import read_source
from foldwise.workflow.jobs.overrides import sample_settings
from foldwise.workflow.jobs.project import without_secrets


class ConfigWriter:
    """Keeps the config's text as it is now, since users go on editing it while the sweep runs."""

    def __init__(self, cfg: Config, fixed: Mapping[str, Any]) -> None:
        self._cfg, self._text = cfg, read_source(cfg.config_file)
        # A copy would spread a secret, or look for files beside itself.
        if scrub_source(self._text) != self._text or re.search(r"__file__(?!\)\.(split|stem))", self._text):
            self._text = f"from {cfg.config_file.stem} import cfg\n"
        given = sample_settings(cfg) | cfg.config_overrides | dict(fixed)
        self._given = {key: given[key] for key in without_secrets(given)}

    def write(self, folder: Path, suffix: str, about: str, settings: Mapping[str, Any]) -> Path:
        cfg = self._cfg
        file = folder / (re.sub(r"\W", "_", f"{cfg.name}_{suffix}") + ".py")
        elsewhere = cfg.output_dir != f"output/{cfg.name}"
        own = {"name": None, "output_dir": f"{Path(str(cfg.output_dir))}_{suffix}" if elsewhere else None}
        given = {key: value for key, value in self._given.items() if key not in {*settings, *own}}
        blocks = {about: settings, "As in all its trials": given, "An experiment of its own": own}
        parts = [
            "\n".join([f"# {title}", *(f"cfg.{key} = {self._code(key, value)}" for key, value in values.items())])
            for title, values in blocks.items()
        ]
        imports = {"Path(": "from pathlib import Path", "np.array(": "import numpy as np"}
        needed = [line for call, line in imports.items() if f"= {call}" in "".join(parts)]
        write_text(file, "\n\n".join([self._text.rstrip(), *needed, *parts]) + "\n")
        return file

    def _code(self, key: str, value: Any) -> str:
        if isinstance(value, os.PathLike):
            return f"Path({os.fspath(value)!r})"
        if hasattr(value, "tolist"):
            return f"np.array({value.tolist()!r})"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        return repr(tuple(value) if isinstance(value, list) and isinstance(getattr(self._cfg, key), tuple) else value)
