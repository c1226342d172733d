"""Find and import a competition folder's plug-ins.

They keep their bare names on `sys.path`, so that `spawn` and `forkserver` workers can import them too.
"""

import importlib
import importlib.machinery as machinery
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from foldwise.config.options import Config
from foldwise.core.errors import UsageError, did_you_mean

FOLDERS = ("configs", "data", "models", "postprocess")
# The option that names a plug-in -> its folder, and the name that it must define.
KINDS = {
    "dataset": ("data", "CustomDataset"),
    "model": ("models", "Net"),
    "post_process_pipeline": ("postprocess", None),
    "prepare": ("data", "prepare"),
    "sample_data": ("data", "make_sample"),
}

_on_path: list[Path] = []


class _FromSource(machinery.SourceFileLoader):
    """Cached bytecode misses an edit that is made within a second and keeps the file's size."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def search_path(root: Path) -> list[Path]:
    """The root comes first, so that a models/utils.py does not hide utils.py."""
    return [root, *(root / folder for folder in FOLDERS), root / "metrics"]


def use_project(root: Path, config_folder: Path) -> None:
    """Make this folder's plug-ins importable, and forget those imported before: configs mutate what they import."""
    forget = [folder for folder in _on_path if folder != root]
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if name == "configs" or (file and name != "__main__" and Path(file).parent in forget):
            del sys.modules[name]
    stale = {str(folder) for folder in _on_path}
    _on_path[:] = [config_folder, *search_path(root)]
    sys.path[:] = dict.fromkeys([*map(str, _on_path), *(entry for entry in sys.path if entry not in stale)])
    for folder in _on_path:
        sys.path_importer_cache[str(folder)] = machinery.FileFinder(
            str(folder),
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_FromSource, machinery.SOURCE_SUFFIXES),
        )


def is_plugin_module(name: str | None) -> bool:
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    return bool(file) and Path(str(file)).parent in _on_path


def module_file(folder: Path, name: str) -> Path | None:
    stem = folder.joinpath(*name.split("."))
    return next((file for file in (Path(f"{stem}.py"), stem / "__init__.py") if file.is_file()), None)


def plugin_file(cfg: Config, kind: str) -> Path | None:
    """The file of the plug-in that the option `kind` names, or None if it names none."""
    name = getattr(cfg, kind)
    if not name:
        return None
    folder = cfg.project_dir / KINDS[kind][0]
    for place in (folder, *search_path(cfg.project_dir), cfg.config_file.parent):
        if file := module_file(place, name):
            return file
    hint = did_you_mean(name, (file.stem for file in folder.glob("*.py")))
    raise UsageError(f"{kind} is {name!r}, but there is no {folder.name}/{name}.py.{hint}")


def import_file(name: str, file: Path) -> ModuleType:
    module = importlib.import_module(name)
    if Path(module.__file__ or "").resolve() != file.resolve():
        raise UsageError(f"{file} has the same name as {module.__file__ or 'a built-in module'}. Rename it.")
    return module


def import_plugin(cfg: Config, kind: str) -> Any:
    """Import the module that the option `kind` names, or return None if it names none."""
    file = plugin_file(cfg, kind)
    if file is None:
        return None
    module = import_file(getattr(cfg, kind), file)
    needed = KINDS[kind][1]
    if needed and not hasattr(module, needed):
        raise UsageError(f"{file} must define {needed}.")
    return module


def metric_file(cfg: Config) -> Path:
    own = cfg.project_dir / "metrics" / f"{cfg.metric}.py"
    return own if own.is_file() else cfg.project_dir / "metrics.py"


def run_file(file: Path) -> ModuleType:
    # By path, since a metrics/ package would hide metrics.py, and a metric may share a name with a library.
    spec = importlib.util.spec_from_file_location(file.stem, file, loader=_FromSource(file.stem, str(file)))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    spec.loader.exec_module(module)
    return module


def submission_writer(cfg: Config) -> Callable[..., Any] | None:
    """The older `create_submission`, from the postprocess module or a top-level submission.py."""
    writer = getattr(import_plugin(cfg, "post_process_pipeline"), "create_submission", None)
    file = cfg.project_dir / "submission.py"
    # A script of that name that is meant to be run on its own must not be imported.
    if writer is None and file.is_file() and b"create_submission" in file.read_bytes():
        return getattr(import_file("submission", file), "create_submission", None)
    return writer
