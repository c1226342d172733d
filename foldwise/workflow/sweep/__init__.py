"""Search `cfg.search_space` with Optuna. Each trial is an ordinary experiment."""

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.config.prepare import prepare_data
from foldwise.core.console import say
from foldwise.core.errors import FoldwiseError, UsageError, first_few
from foldwise.core.secrets import masked
from foldwise.predictions.direction import known_mode, metric_mode
from foldwise.predictions.truth import Truth
from foldwise.store.describe import describe
from foldwise.store.identity import fingerprint_of
from foldwise.workflow.check import fold_to_try
from foldwise.workflow.jobs.devices import Slot, make_slots
from foldwise.workflow.jobs.launch import Job, stopping
from foldwise.workflow.jobs.project import ProjectSpec, frozen
from foldwise.workflow.sweep.best_config import ConfigWriter
from foldwise.workflow.sweep.search_space import SearchSpace
from foldwise.workflow.sweep.study import Held, Search, Study, trials_table
from foldwise.workflow.sweep.trial import TrialRun

_FAILURES_TO_GIVE_UP = 3
_IN_EVERY_TRIAL = {"resume": "auto", "save_checkpoint": True}


@dataclass
class Sweep:
    folder: Path
    summary: dict[str, Any]  # what sweep.json holds
    configs: dict[int, Path]  # of the best trials, by number

    @property
    def trials(self) -> pd.DataFrame:
        return trials_table(self.summary)


def sweep(
    cfg: Config,
    trials: int,
    *,
    objectives: Sequence[str] = (),
    folds: Sequence[int] | str | None = None,
    out: str | Path | None = None,
    storage: str | None = None,
    prune_after: int = 2,
    startup_trials: int = 5,
    sampler_seed: int = 0,
    keep_weights: bool = False,
    jobs: int | None = None,
    gpus: Sequence[int] | None = None,
    gpus_per_job: int = 1,
) -> Sweep:
    """Run trials until the study has `trials` of them, those of earlier calls and other processes included.

    An objective is a figure of the result file, as "name", "name:max" or "name:min". `folds` may be "all".
    A trial can be pruned from its evaluation number `prune_after` on; 0 never prunes.
    """
    if trials < 1 or min(prune_after, startup_trials, sampler_seed) < 0:
        raise UsageError("--trials must be at least 1, and --prune_after, --startup_trials and --sampler_seed 0.")
    if fixed := [key for key in _IN_EVERY_TRIAL if key in cfg.config_overrides]:
        raise UsageError(f"A sweep takes no --{fixed[0]}: it resumes its trials, and keeps the best one's weights.")
    space = SearchSpace(cfg)
    search = Search(_objectives(cfg, objectives), trials, prune_after, startup_trials, sampler_seed)
    slots = make_slots(cfg.gpu, jobs, gpus, gpus_per_job)
    folder = Path(out or Path(str(cfg.output_dir), "sweep"))
    with frozen(cfg) as source:
        prepare_data(cfg)
        sweeper = _Sweeper(cfg, space, _folds(cfg, folds), Study(folder, str(cfg.name), storage, search), keep_weights)
        with sweeper.study.locked():
            sweeper.study.open(sweeper.definition(gpus_per_job))
        return sweeper.run(source, slots)


class _Sweeper:
    def __init__(
        self, cfg: Config, space: SearchSpace, folds: list[int | None], study: Study, keep_weights: bool
    ) -> None:
        self.cfg, self.space, self.folds, self.study, self.keep_weights = cfg, space, folds, study, keep_weights
        self.fixed = {"seed": max(cfg.seed, 0)}  # one seed for all, so that trials differ by their settings
        self.writer = ConfigWriter(cfg, self.fixed | ({"fold": folds[0]} if len(folds) == 1 else {}))
        self.about = {"folds": folds, "search_space": masked(describe(cfg.search_space))}

    def definition(self, ranks: int) -> dict[str, Any]:
        parts = fingerprint_of(Config(**vars(self.cfg) | {"world_size": ranks}))
        every = parts.weights | parts.score | {"global_batch_size": self.cfg.global_batch_size}
        shared = {key: value for key, value in every.items() if key not in {*self.space.dimensions, "batch_size_val"}}
        objectives = [f"{name}:{mode}" for name, mode in self.study.search.objectives.items()]
        return shared | self.about | self.fixed | {"objectives": objectives}

    def run(self, source: ProjectSpec, slots: Sequence[Slot]) -> Sweep:
        active: dict[int, tuple[Held, TrialRun]] = {}
        jobs: list[Job] = []
        failures, look_for_work = 0, True
        try:
            with stopping(jobs):
                while look_for_work or active:
                    for place in [place for place in range(len(slots)) if look_for_work and place not in active]:
                        if started := self._take(source, slots[place]):
                            active[place] = started
                            jobs.append(started[1].job)
                    look_for_work = False
                    for place, (held, trial) in list(active.items()):
                        trial.advance()
                        if trial.state:
                            del active[place]
                            look_for_work, failures = True, failures + (trial.state == "failed")
                            if not self._end(held, trial).summary["best"] and failures >= _FAILURES_TO_GIVE_UP:
                                raise _nothing_works(trial)
                    time.sleep(0.05)
        finally:
            for held, _ in active.values():
                held.lock.release()
            with self.study.locked():
                swept = self._publish()
        if failures and all(row["state"] == "failed" for row in swept.summary["trials"]):
            raise _nothing_works(trial)
        return swept

    def _take(self, source: ProjectSpec, slot: Slot) -> tuple[Held, TrialRun] | None:
        with self.study.locked():
            held = self.study.take(self.space)
            if held is None:
                return None
            self.study.summary(self.about)
        say(f"Trial {held.trial.number} {'goes on' if held.resumed else 'starts'}: {in_words(masked(held.params))}")
        own = {"name": f"{self.cfg.name}_{held.folder.name}", "output_dir": str(held.folder)}
        overrides = self.fixed | self.space.overrides(held.params) | own | _IN_EVERY_TRIAL
        job = Job(source, overrides, held.folder / "console.log")
        hopeless = functools.partial(self.study.report, held)
        return held, TrialRun(job, slot, self.folds, list(self.study.search.objectives), hopeless)

    def _end(self, held: Held, trial: TrialRun) -> Sweep:
        with self.study.locked():
            self.study.end(held, str(trial.state), trial.values if trial.state == "complete" else None, trial.message)
            swept = self._publish()
        number = held.trial.number
        if trial.state == "complete":
            values = dict(zip(self.study.search.objectives, trial.values, strict=True))
            say(f"Trial {number}: {in_words(values)}{'  (best)' * (number in swept.summary['best'])}")
        else:
            say(f"Trial {number} {'is pruned.' if trial.state == 'pruned' else f'failed: {trial.message}'}")
        return swept

    def _publish(self) -> Sweep:
        """Bring the folder up to date: the summary, the best trials' configs, and only their weights."""
        summary, folder = self.study.summary(self.about), self.study.folder
        by_number = {trial["number"]: trial for trial in summary["trials"]}
        configs: dict[int, Path] = {}
        for trial in (by_number[number] for number in summary["best"]):
            about = f"Trial {trial['number']} of the sweep: {in_words(trial['values'])}"
            place, suffix = (folder / trial["folder"], trial["folder"]) if configs else (folder, "best")
            configs[trial["number"]] = self.writer.write(place, suffix, about, self.space.overrides(trial["params"]))
        if not self.keep_weights:
            self.study.drop_weights(summary)
        return Sweep(folder, summary, configs)


def _nothing_works(trial: TrialRun) -> FoldwiseError:
    kind = FoldwiseError if trial.job.crashed else UsageError
    return kind(f"No trial has worked, so the sweep stops. The last one: {trial.message}\nSee {trial.job.log}.")


def in_words(values: Mapping[str, Any]) -> str:
    def short(value: Any) -> str:
        if isinstance(value, dict):
            return f"({in_words(value)})"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(short, value))}]"
        return f"{value:.5g}" if isinstance(value, float) else str(value)

    return ", ".join(f"{key} {short(value)}" for key, value in values.items())


def _objectives(cfg: Config, given: Sequence[str]) -> dict[str, str]:
    """Whether each is to be "max" or "min", by name."""
    default = cfg.monitor or ("score" if cfg.calc_metric and not cfg.simple_eval else "val_loss")
    objectives = {}
    for text in as_list(given) or [default]:
        name, _, mode = text.partition(":")
        name = "val_loss" if name in ("loss", "val_loss") else name.removeprefix("val_")
        mode = mode or known_mode(cfg, name) or ("" if given else metric_mode(cfg))
        if mode not in ("max", "min"):
            raise UsageError(f"Say which way is better: --objective {name}:max or {name}:min.")
        objectives[name] = mode
    return objectives


def _folds(cfg: Config, given: Sequence[int] | str | None) -> list[int | None]:
    if given and "fold" in cfg.config_overrides:
        raise UsageError("Give --fold or --folds, not both.")
    listed: Any = Truth(cfg).folds if given == "all" else given
    folds = list(dict.fromkeys(listed or [fold_to_try(cfg)]))
    nothing_held_out = folds == [None] and cfg.train_df and not cfg.val_df
    if -1 in folds or nothing_held_out or not (cfg.train and cfg.val):
        raise UsageError("A sweep must train, and validate on other rows. Give it a fold from 0, or val_df.")
    if given and (cfg.train_df or cfg.val_df) and (absent := [fold for fold in folds if fold not in Truth(cfg).folds]):
        raise UsageError(f"There is no fold {first_few(absent)}. The folds are {first_few(Truth(cfg).folds, 12)}.")
    return folds
