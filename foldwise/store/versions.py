"""The versions of what a run has imported. They are recorded, and are no part of its identity."""

import os
import platform
import re
import sys
from pathlib import Path

from foldwise import __version__


def imported_versions() -> dict[str, str]:
    """Of Python, foldwise, and every installed library that has been imported."""
    versions = {"python": platform.python_version(), "foldwise": __version__}
    imported = {name.partition(".")[0] for name in sys.modules}
    libraries: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for info in Path(folder).glob("*.dist-info"):
            name, _, version = info.stem.rpartition("-")
            if _modules_of(info, name) & imported:
                libraries.setdefault(name.lower().replace("_", "-"), version)
    return versions | {name: libraries[name] for name in sorted(libraries) if name not in versions}


def _modules_of(info: Path, name: str) -> set[str]:
    """`importlib.metadata.packages_distributions` tells the same, but takes seconds."""
    try:
        record = (info / "RECORD").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return {name.lower()}
    return set(re.findall(r"^(\w+)(?:/__init__)?\.py,", record, re.MULTILINE)) | {name.lower()}
