"""Start a competition folder."""

import ast
import shutil
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from foldwise.core.errors import UsageError, did_you_mean, first_few
from foldwise.core.files import atomic, write_text

PACKAGE = Path(__file__).parent.parent
DEFAULT_RECIPE = "digits"
_GITIGNORE = "__pycache__/\n.venv/\n/.foldwise/\n/input/\n/output/\n"


@dataclass(frozen=True)
class Recipe:
    """An entry of recipes.toml, which explains the fields."""

    name: str
    about: str
    files: list[str]
    requires: list[str] = field(default_factory=list)
    folds: bool = True


@dataclass(frozen=True)
class Template:
    """The files that a competition folder can be made of, by their paths in it."""

    common: list[str]
    recipes: dict[str, Recipe]

    @classmethod
    def load(cls) -> "Template":
        listing = tomllib.loads((PACKAGE / "recipes.toml").read_text(encoding="utf-8"))
        recipes = {name: Recipe(name, **entry) for name, entry in listing["recipes"].items()}
        return cls(listing["common"], recipes)

    def recipe(self, name: str) -> Recipe:
        """By its name, or by its config's."""
        name = name.removeprefix("cfg_")
        if name not in self.recipes:
            hint = did_you_mean(name, self.recipes)
            raise UsageError(f"There is no recipe {name}.{hint} There are: {', '.join(self.recipes)}.")
        return self.recipes[name]

    def files(self, without: Recipe | None = None) -> set[str]:
        names = set(self.common)
        for recipe in self.recipes.values():
            if recipe is not without:
                names.update(recipe.files)
        return names


def new_project(folder: str | Path, recipe: str = DEFAULT_RECIPE, standalone: bool = False) -> list[Path]:
    """Write the scripts and a recipe into `folder`, and return what was written. No file is ever overwritten.

    A standalone folder carries the package too, so it trains with only requirements.txt installed.
    """
    folder = Path(folder)
    template = Template.load()
    chosen = template.recipe(recipe)
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file.")

    originals = {name: _template_folder() / name for name in [*chosen.files, *template.common]}
    if standalone:
        originals.update(_package_files(template))
    may_differ = set()
    if _imports_foldwise(folder / "train.py"):  # the scripts, and what recipes share, are the user's by now
        may_differ = template.files(without=chosen)

    missing = {}
    in_the_way = []
    for name, original in originals.items():
        target = folder / name
        if not target.exists():
            missing[target] = original
        elif name not in may_differ and not _same_content(target, original):
            in_the_way.append(target)
    if in_the_way:
        raise UsageError(f"These files exist already, so nothing was written: {first_few(in_the_way)}.")

    try:
        for target, original in missing.items():
            with atomic(target) as partial:
                shutil.copyfile(original, partial)
        _add_requirements(folder / "requirements.txt", chosen.requires)
        if not (folder / ".gitignore").exists():
            write_text(folder / ".gitignore", _GITIGNORE)
    except OSError as error:
        raise UsageError(f"Cannot write in {folder}: {error.strerror}.") from None
    return list(missing)


def _template_folder() -> Path:
    """In an installed package, the wheel's copy; in a clone, the root itself."""
    if (PACKAGE / "template").is_dir():
        return PACKAGE / "template"
    return PACKAGE.parent


def _package_files(template: Template) -> dict[str, Path]:
    """The package as the wheel has it, so that `new` works from the copy too."""
    originals = {}
    for file in PACKAGE.rglob("*"):
        if file.is_file() and "__pycache__" not in file.parts:
            originals[f"foldwise/{file.relative_to(PACKAGE).as_posix()}"] = file
    for name in sorted(template.files()):
        originals[f"foldwise/template/{name}"] = _template_folder() / name
    return originals


def _imports_foldwise(script: Path) -> bool:
    try:
        tree = ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return False
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
    return any(module.partition(".")[0] == "foldwise" for module in modules)


def _same_content(one: Path, other: Path) -> bool:
    return one.is_file() and one.read_bytes() == other.read_bytes()


def _add_requirements(file: Path, packages: list[str]) -> None:
    lines = file.read_text(encoding="utf-8").splitlines()
    added = [package for package in packages if package not in lines]
    if added:
        write_text(file, "\n".join([*lines, *added]) + "\n")
