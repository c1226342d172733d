"""Write a sweep's best settings as a config file."""

import ast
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

    def __init__(self, cfg: Config, shared: Mapping[str, Any]) -> None:
        """`shared` is what the sweep sets alike in every trial."""
        self._cfg = cfg
        self._text = read_source(cfg.config_file)
        holds_a_secret = scrub_source(self._text) != self._text
        if holds_a_secret or _depends_on_its_folder(self._text):
            self._text = f"from {cfg.config_file.stem} import cfg\n"
        given = sample_settings(cfg) | cfg.config_overrides | dict(shared)
        self._shared = {key: given[key] for key in without_secrets(given)}

    def write(self, folder: Path, suffix: str, title: str, settings: Mapping[str, Any]) -> Path:
        own: dict[str, Any] = {"name": None, "output_dir": None}
        if self._cfg.output_dir != f"output/{self._cfg.name}":
            own["output_dir"] = f"{Path(str(self._cfg.output_dir))}_{suffix}"
        shared = {key: value for key, value in self._shared.items() if key not in settings and key not in own}

        blocks = [
            self._text.rstrip(),
            *_imports_for([*settings.values(), *shared.values()]),
            self._block(title, settings),
            self._block("As in all its trials", shared),
            self._block("An experiment of its own", own),
        ]
        module = re.sub(r"\W", "_", f"{self._cfg.name}_{suffix}")
        file = folder / f"{module}.py"
        write_text(file, "\n\n".join(blocks) + "\n")
        return file

    def _block(self, title: str, values: Mapping[str, Any]) -> str:
        lines = [f"# {title}"]
        for key, value in values.items():
            if isinstance(value, list) and isinstance(getattr(self._cfg, key), tuple):
                value = tuple(value)  # the study keeps a tuple as a list
            lines.append(f"cfg.{key} = {_as_code(value)}")
        return "\n".join(lines)


def _as_code(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return f"Path({os.fspath(value)!r})"
    if hasattr(value, "tolist"):
        return f"np.array({value.tolist()!r})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def _imports_for(values: list[Any]) -> list[str]:
    imports = []
    if any(isinstance(value, os.PathLike) for value in values):
        imports.append("from pathlib import Path")
    if any(hasattr(value, "tolist") for value in values):
        imports.append("import numpy as np")
    return imports


def _depends_on_its_folder(source: str) -> bool:
    """Whether it uses `__file__` for more than its own name, so that a copy would look for files beside itself."""
    uses = 0
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Name(id="__file__") | ast.Attribute(attr="__file__") | ast.Constant(value="__file__"):
                uses += 1
            case ast.Attribute() if _takes_own_name(node):
                uses -= 1  # for the `__file__` inside it
    return uses > 0


def _takes_own_name(node: ast.Attribute) -> bool:
    """`Path(__file__).stem` or `os.path.basename(__file__).split`."""
    match node.value:
        case ast.Call(func=function, args=[ast.Name(id="__file__")]):
            is_basename = ast.unparse(function).endswith("basename")
            return node.attr == "stem" or (node.attr == "split" and is_basename)
    return False
