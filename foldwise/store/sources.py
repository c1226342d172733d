"""Which of the competition folder's source files a run uses. Found by reading imports, so nothing gets run."""

import ast
import re
import shutil
import sys
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path

from foldwise.config.options import OPTIONS, RUN_VALUES, Config
from foldwise.config.plugins import KINDS, metric_file, module_file, plugin_file, search_path
from foldwise.core.files import PARTIAL, disk_errors
from foldwise.store.secrets import scrub_source

_HAS_A_CFG = re.compile(r"^(from \S+ import .*\b\w*cfg\b|\w*cfg\b)", re.MULTILINE)
_LONGEST_MODULE_NAME = 200


def read_source(file: Path) -> str:
    with tokenize.open(file) as source:
        return source.read()


def reached_from(cfg: Config, files: Iterable[Path | None]) -> set[Path]:
    """These files, and every file of the competition folder that they import, however indirectly."""
    found: set[Path] = set()
    waiting = [file for file in files if file and file.is_file()]
    while waiting:
        file = waiting.pop()
        if file not in found:
            found.add(file)
            waiting += _imported_by(cfg, file)
    return found


def _imported_by(cfg: Config, file: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(read_source(file))
    except (SyntaxError, UnicodeError):
        return  # importing it will tell
    folders = [cfg.config_file.parent, *search_path(cfg.project_dir)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from _module_files([alias.name for alias in node.names], folders)
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
            if node.level:
                yield from _module_files(names, [file.parents[node.level - 1]])
            else:
                yield from _module_files(names, folders)


def _module_files(names: Iterable[str], folders: list[Path]) -> Iterator[Path]:
    """For `a.b`, the files of both `a` and `a.b`, each from the first folder that has it."""
    for name in names:
        parts = name.split(".")
        if parts[0] == "foldwise":
            continue
        for length in range(1, len(parts) + 1):
            for folder in folders:
                file = module_file(folder, ".".join(parts[:length]))
                if file:
                    yield file
                    break


def _without_configs(cfg: Config, files: set[Path]) -> set[Path]:
    return {file for file in files if not _is_config(cfg, file)}


def _is_config(cfg: Config, file: Path) -> bool:
    """Not every module in configs/ is one: augmentations.py often lies there."""
    in_configs = file.parent in (cfg.project_dir / "configs", cfg.config_file.parent)
    return file == cfg.config_file or (in_configs and bool(_HAS_A_CFG.search(read_source(file))))


def training_sources(cfg: Config) -> set[Path]:
    """The code that decides the weights. Configs count by their values instead."""
    files = reached_from(cfg, [plugin_file(cfg, "dataset"), plugin_file(cfg, "model"), *_named_by_own_keys(cfg)])
    scripts = reached_from(cfg, [cfg.project_dir / "train.py", cfg.project_dir / "utils.py"])
    files |= scripts - {plugin_file(cfg, "post_process_pipeline"), metric_file(cfg)}
    return _without_configs(cfg, files)


def _named_by_own_keys(cfg: Config) -> Iterator[Path | None]:
    """A model may import a module by a name that the config holds."""
    for key, value in vars(cfg).items():
        if key in OPTIONS or key in RUN_VALUES:
            continue
        if isinstance(value, str) and value.isidentifier() and len(value) < _LONGEST_MODULE_NAME:
            yield module_file(cfg.project_dir / "data", value)
            yield module_file(cfg.project_dir / "models", value)


def scoring_sources(cfg: Config) -> set[Path]:
    return _without_configs(cfg, reached_from(cfg, [plugin_file(cfg, "post_process_pipeline"), metric_file(cfg)]))


def submission_sources(cfg: Config) -> set[Path]:
    return _without_configs(cfg, reached_from(cfg, [cfg.project_dir / "submission.py"]))


def all_sources(cfg: Config) -> set[Path]:
    files = [cfg.config_file, cfg.project_dir / "metrics.py", *_imported_so_far(cfg)]
    plugins = [plugin_file(cfg, kind) for kind in KINDS]
    return reached_from(
        cfg, [*files, *plugins, *training_sources(cfg), *scoring_sources(cfg), *submission_sources(cfg)]
    )


def _imported_so_far(cfg: Config) -> Iterator[Path]:
    """Also those that no import statement names."""
    folders = search_path(cfg.project_dir)
    for module in list(sys.modules.values()):
        name = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(name, str) and name.endswith(".py") and Path(name).parent in folders:
            yield Path(name)


def place_of(cfg: Config, file: Path) -> str:
    """Where the file goes in a copy of the competition folder."""
    if file.parent == cfg.config_file.parent and file.parent not in search_path(cfg.project_dir):
        return f"configs/{file.name}"
    if file.is_relative_to(cfg.project_dir):
        return file.relative_to(cfg.project_dir).as_posix()
    return file.name


def copy_sources(cfg: Config, target: Path) -> None:
    """Make `target` a competition folder with just the code of this config, and none of its secrets."""
    partial = target.with_name(f".{target.name}{PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)
    with disk_errors(target):
        for file in all_sources(cfg):
            copy = partial / place_of(cfg, file)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(scrub_source(read_source(file)), encoding="utf-8")
    shutil.rmtree(target, ignore_errors=True)
    partial.rename(target)
