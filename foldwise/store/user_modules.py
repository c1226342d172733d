"""Which modules are the user's own, as against an installed library's."""

import functools
import importlib.util
import os
import site
import sys
import sysconfig
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def is_users_file(file: object) -> bool:
    """Asked of thousands of modules, so the file's spelling is tried before its real path."""
    if not isinstance(file, str) or _is_in_a_library(file) or not os.path.isabs(file):
        return False
    return not _is_in_a_library(os.path.realpath(file))


def _is_in_a_library(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file or file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [str(_PACKAGE), sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


def users_root_of(name: str, project: Path) -> Path | None:
    """The folder on `sys.path` in which `import name` finds a top-level module of the user's, if it does."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):  # a stand-in in sys.modules, which has no spec
        return None
    if spec is None:
        return None
    locations = list(spec.submodule_search_locations or [spec.origin or ""])
    if not locations or not is_users_file(locations[0]):
        return None
    root = Path(os.path.realpath(Path(locations[0]).parent))
    if any(root.glob(f"{name}-*.dist-info")):  # pip installed it there
        return None
    if is_in_competition(root, project):
        return root
    if root in _environments_path() or _is_installed_as_editable(name):
        return None
    return root


def is_in_competition(path: Path, project: Path) -> bool:
    """A job runs a copy of the code, in the working folder of the original."""
    return path.is_relative_to(project) or path.is_relative_to(Path.cwd())


def _is_installed_as_editable(name: str) -> bool:
    """By setuptools' import hook. Other editable installs are in a .pth file."""
    hooks = [sys.modules.get(finder.__module__) for finder in sys.meta_path]
    return any(name in getattr(hook, "MAPPING", ()) for hook in hooks)


def _environments_path() -> set[Path]:
    """What is on `sys.path` before any code of the user's runs."""
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {Path(os.path.realpath(entry)) for entry in [*entries, *_pth_entries()]}


@functools.cache
def _pth_entries() -> list[str]:
    entries = []
    for folder in [*site.getsitepackages(), site.getusersitepackages()]:
        for file in Path(folder).glob("*.pth"):
            lines = file.read_text(errors="replace").splitlines()
            entries += [os.path.join(folder, line) for line in lines if line and not line.startswith(("#", "import"))]
    return entries
