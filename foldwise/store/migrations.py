"""The format of stored files. Every manifest, result, checkpoint, summary and blend passes `migrated` as it is read."""

from pathlib import Path
from typing import Any

from foldwise.core.errors import NewerFormat
from foldwise.core.files import read_json

FORMAT = 1


def migrated(content: dict[str, Any], where: str | Path) -> dict[str, Any]:
    """A stored file's content in today's format. Format 1 is the first, so none needs a change yet."""
    found = content.get("format")
    if isinstance(found, int) and found > FORMAT:
        raise NewerFormat(f"{where} has format {found}, and this foldwise reads up to {FORMAT}. Upgrade foldwise.")
    return content


def read_stored(path: str | Path) -> dict[str, Any]:
    """A JSON file that carries a format number."""
    return migrated(read_json(path), path)
