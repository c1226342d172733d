"""Start a competition folder."""

import shutil
import tomllib
from pathlib import Path
from typing import Any

from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.core.files import atomic, write_text

PACKAGE = Path(__file__).parent.parent
_IGNORED = "__pycache__/\n.venv/\n/input/\n/output/\n"


def template() -> dict[str, Any]:
    return tomllib.loads((PACKAGE / "recipes.toml").read_text(encoding="utf-8"))


def _template_folder() -> Path:
    """In an installed package, the wheel's copy; in a clone, the root itself."""
    return PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent


def new_project(folder: str | Path, recipe: str = "digits", standalone: bool = False) -> list[Path]:
    """Write the scripts and a recipe into `folder`, and return what was written. No file is ever overwritten.

    A standalone folder carries the package too, so it trains with only requirements.txt installed.
    """
    folder, listing, source = Path(folder), template(), _template_folder()
    recipes, recipe = listing["recipes"], recipe.removeprefix("cfg_")
    if recipe not in recipes:
        raise UsageError(
            f"There is no recipe {recipe}.{did_you_mean(recipe, recipes)} There are: {', '.join(recipes)}."
        )
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file.")

    common = {folder / name: source / name for name in listing["common"]}
    files = {folder / name: source / name for name in recipes[recipe]["files"]}
    if standalone:
        files |= _package_files(folder / "foldwise", listing, source)
    # In a competition folder, the scripts are the user's by now, and only the recipe is added.
    is_competition = (folder / "train.py").is_file() and "foldwise" in (folder / "train.py").read_text(errors="replace")
    files |= {target: file for target, file in common.items() if not (is_competition and target.exists())}
    if taken := [target for target, file in files.items() if target.exists() and not _same(target, file)]:
        raise UsageError(f"These files exist already, so nothing was written: {first_few(taken)}.")

    missing = {target: file for target, file in files.items() if not target.exists()}
    try:
        for target, file in missing.items():
            with atomic(target) as partial:
                shutil.copyfile(file, partial)
        _require(folder / "requirements.txt", recipes[recipe].get("requires", []))
        if not (folder / ".gitignore").exists():
            write_text(folder / ".gitignore", _IGNORED)
    except OSError as error:
        raise UsageError(f"Cannot write in {folder}: {error.strerror}.") from None
    return list(missing)


def _package_files(target: Path, listing: dict[str, Any], source: Path) -> dict[Path, Path]:
    names = [*listing["common"], *(name for recipe in listing["recipes"].values() for name in recipe["files"])]
    own = (file for file in PACKAGE.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {target / file.relative_to(PACKAGE): file for file in own} | {
        target / "template" / name: source / name for name in names
    }


def _same(one: Path, other: Path) -> bool:
    return one.is_file() and one.read_bytes() == other.read_bytes()


def _require(file: Path, packages: list[str]) -> None:
    lines = file.read_text(encoding="utf-8").splitlines()
    if added := [package for package in packages if package not in lines]:
        write_text(file, "\n".join([*lines, *added]) + "\n")
