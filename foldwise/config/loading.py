"""Load a config module, apply the flags, and check the result."""

import difflib
import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foldwise.config import plugins
from foldwise.config.flags import as_type_of, parse_value, split_flags
from foldwise.config.help import help_text
from foldwise.config.options import OPTIONS, RUN_VALUES, Config, as_list
from foldwise.config.prepare import use_sample
from foldwise.config.spellings import respelled
from foldwise.core import secrets
from foldwise.core.console import logger, say, warn
from foldwise.core.errors import UsageError, did_you_mean
from foldwise.core.files import read_json

# Names a JSON object of overrides, for a program that starts train.py. Flags win over it.
OVERRIDES_FILE = "FOLDWISE_OVERRIDES_FILE"


def load_config(
    argv: Sequence[str] | None = None, root: str | Path | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """The config that `-C` names in `root` (the working folder), with `overrides` and then the flags applied."""
    flags = split_flags(sys.argv[1:] if argv is None else argv)
    secrets.remember(flags)
    if "help" in flags:
        print(help_text())
        raise SystemExit(0)
    if argv is None and os.environ.get(OVERRIDES_FILE):
        overrides = read_json(os.environ[OVERRIDES_FILE]) | dict(overrides or {})

    cfg = _import_config(flags.pop("config", None), Path(root or ".").resolve())
    secrets.remember(cfg)
    _override(cfg, overrides or {}, flags)
    for key, declared in OPTIONS.items():
        if declared.kind is not Any:
            setattr(cfg, key, declared.check(getattr(cfg, key)))
    logger.setLevel(cfg.log_level.upper())
    for kind in plugins.KINDS:
        plugins.plugin_file(cfg, kind)
    use_sample(cfg)
    _derive(cfg)
    _check_together(cfg)
    _mind_other_meanings(cfg)
    return cfg


def _import_config(name: str | None, root: Path) -> Config:
    known = sorted(file.stem for file in (root / "configs").glob("*.py"))
    if not name:
        raise UsageError(f"Name a config with -C. There are: {', '.join(known) or 'none in ' + str(root / 'configs')}.")
    stem = name.removesuffix(".py")
    places = [Path(f"{stem}.py"), root / f"{stem}.py"]
    places.insert(len(places) if Path(stem).name != stem else 0, root / "configs" / f"{stem}.py")
    file = next((place.parent.resolve() / place.name for place in places if place.is_file()), None)
    if file is None:
        raise UsageError(f"There is no config {name} in {root / 'configs'}.{did_you_mean(Path(stem).name, known)}")
    if "." in file.stem:
        raise UsageError(f"Python cannot import {file.name}, which has a dot in its name. Rename it.")
    plugins.use_project(root, file.parent)
    try:
        source = getattr(plugins.import_file(file.stem, file), "cfg", None)
    except Exception as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):  # the message may quote what was set so far
            if Path(frame.f_code.co_filename).parent in (file.parent, root / "configs"):
                secrets.remember(frame.f_globals)
        raise
    if not hasattr(source, "__dict__"):
        raise UsageError(f"{file} must define cfg, a foldwise.Config or a SimpleNamespace.")

    keys = dict.fromkeys([*vars(source), *dir(source)])  # dir() adds what its class, or a base class, holds
    values = {key: getattr(source, key) for key in keys if not key.startswith("__")}
    for key in values.keys() - OPTIONS.keys() - RUN_VALUES:
        if near := _nearly_an_option(key):
            warn(f"{file.name} sets {key}, which is no option of the engine. Did you mean {near}?")
    cfg = Config(**respelled(values))
    cfg.project_dir, cfg.config_file, cfg.device = root, file, "cpu"
    cfg.rank, cfg.local_rank, cfg.world_size, cfg.distributed = 0, 0, 1, False
    cfg.curr_epoch, cfg.curr_step, cfg.curr_stage, cfg.use_assets = 0, 0, "train", False
    return cfg


def _nearly_an_option(key: str) -> str | None:
    key = key.lower()
    shuffled = [name for name in OPTIONS if name == key or (len(name) > 4 and sorted(name) == sorted(key))]
    close = [name for name in difflib.get_close_matches(key, OPTIONS, cutoff=0.88) if name != key.rstrip("_0123456789")]
    return next(iter(shuffled + close), None)


def _override(cfg: Config, values: Mapping[str, Any], flags: Mapping[str, str | None]) -> None:
    own = {key.lower(): key for key in vars(cfg) if key not in RUN_VALUES}
    changes = {}
    for key in [*values, *flags]:
        if key in RUN_VALUES:
            raise UsageError(f"--{key} is set by the run itself. To pick a device use --gpu, with -1 for the CPU.")
        if key not in vars(cfg):
            raise UsageError(f"Unknown flag --{key}.{did_you_mean(key, own.values(), cutoff=0.3)}")
        old = getattr(cfg, key)
        changes[key] = parse_value(key, flags[key], old) if key in flags else as_type_of(old, values[key])
    secrets.remember(changes)
    logger.setLevel(OPTIONS["log_level"].check(changes.get("log_level", cfg.log_level)).upper())
    for key, new in changes.items():
        say(f"{key}: {secrets.masked(getattr(cfg, key), key)!r} -> {secrets.masked(new, key)!r}")
        setattr(cfg, key, new)
    cfg.config_overrides = changes


def _derive(cfg: Config) -> None:
    cfg.name = cfg.name or cfg.config_file.stem
    cfg.output_dir = os.path.expanduser(cfg.output_dir or f"output/{cfg.name}")
    cfg.batch_size_val = cfg.batch_size_val or cfg.batch_size
    cfg.batch_size_test = cfg.batch_size_test or cfg.batch_size_val
    cfg.amp_wanted = cfg.mixed_precision
    if cfg.pretrained_weights and not (cfg.epochs or cfg.max_steps) and "train" not in cfg.config_overrides:
        cfg.train = False
    # Shared defaults often turn on every stage. Only a run with no tables at all has a test stage without one.
    if cfg.test is None or (cfg.test and cfg.train_df and "test" not in cfg.config_overrides):
        cfg.test = bool(cfg.test_df)
    if cfg.create_submission is None:
        cfg.create_submission = bool(cfg.sample_submission and cfg.test)


def _check_together(cfg: Config) -> None:
    mixed, rates = "_mixed" in cfg.optimizer.lower(), as_list(cfg.lr)
    mistakes = {
        "The config must set dataset, a module in data/.": not cfg.dataset,
        "The config must set model, a module in models/.": not cfg.model,
        "Set epochs or max_steps to at least 1, or train to False.": cfg.train and not (cfg.epochs or cfg.max_steps),
        f"The optimizer {cfg.optimizer} takes lr = [backbone, head].": mixed and len(rates) != 2,
        "Several rates in lr need an optimizer with the suffix _mixed.": not mixed and isinstance(cfg.lr, list),
        f"min_lr ({cfg.min_lr}) is above lr ({cfg.lr}).": cfg.min_lr > max(rates, default=0),
        "Set warmup or warmup_ratio, not both.": cfg.warmup and cfg.warmup_ratio,
        "The schedule steplr needs epochs_step.": cfg.schedule == "steplr" and not cfg.epochs_step,
        "The schedule inverse_time needs lr_decay_rate.": cfg.schedule == "inverse_time" and not cfg.lr_decay_rate,
        "ema_decay must be below 1, or the average never moves.": cfg.ema_decay == 1,
        "fold_mode forward needs a fold.": cfg.fold_mode == "forward" and cfg.fold is None,
        "early_stopping needs val.": cfg.train and cfg.early_stopping and not cfg.val,
        "create_submission needs a test stage: set test_df.": (
            cfg.create_submission and not cfg.test and cfg.config_overrides.get("create_submission")
        ),
    }
    for message, made in mistakes.items():
        if made:
            raise UsageError(message)


def _mind_other_meanings(cfg: Config) -> None:
    """Where another train.py would have read the same keys differently."""
    if cfg.train and not cfg.max_steps and cfg.warmup > cfg.epochs:
        warn(f"warmup counts epochs, so {cfg.warmup:g} outlasts the run's {cfg.epochs}.")
    for switch in ("ema", "use_ema"):
        if cfg.ema_decay and not getattr(cfg, switch, True):
            warn(f"{switch} is no option of the engine, and ema_decay turns the average on. For none, set it to 0.")
    for key in ("optim_betas", "optim_eps"):  # shared defaults hold them for Adam
        if cfg.optimizer.lower().split("_")[0] == "sgd" and getattr(cfg, key) and key not in cfg.config_overrides:
            warn(f"SGD takes no {key}, so it is left out.")
            setattr(cfg, key, None)


def derive_accumulation(cfg: Config) -> None:
    """Turn global_batch_size into grad_accumulation, once the number of ranks is known."""
    if not cfg.global_batch_size:
        return
    at_once = cfg.batch_size * cfg.world_size
    accumulation, left_over = divmod(cfg.global_batch_size, at_once)
    if left_over:
        raise UsageError(
            f"global_batch_size {cfg.global_batch_size} is no multiple of "
            f"batch_size {cfg.batch_size} x {cfg.world_size} rank(s)."
        )
    if cfg.config_overrides.get("grad_accumulation", accumulation) != accumulation:
        raise UsageError(f"global_batch_size {cfg.global_batch_size} needs grad_accumulation {accumulation} here.")
    cfg.grad_accumulation = accumulation


def for_fold(cfg: Config, key: str) -> str | None:
    """The path that an option names for this run's fold. Fold -1 takes fold 0's."""
    value = getattr(cfg, key)
    if isinstance(value, list):
        if cfg.fold is None:
            raise UsageError(f"{key} is a list by fold, so the run needs --fold.")
        if max(cfg.fold, 0) >= len(value):
            raise UsageError(f"{key} lists {len(value)} files, so it has none for fold {cfg.fold}.")
        value = value[max(cfg.fold, 0)]
    return os.path.expanduser(value) if value else None
