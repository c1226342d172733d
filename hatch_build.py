"""Put the template into the wheel file by file: whole folders would drag users' tables and weights along."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class TemplateHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        template = tomllib.loads((Path(self.root) / "foldwise" / "recipes.toml").read_text(encoding="utf-8"))
        names = set(template["common"])
        for recipe in template["recipes"].values():
            names.update(recipe["files"])
        for name in sorted(names):
            build_data["force_include"][name] = f"foldwise/template/{name}"
