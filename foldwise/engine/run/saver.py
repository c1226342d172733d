"""Resume states and checkpoints, and the stop that follows a save.

A state is taken before an evaluation and not after it, so that a failing metric never costs a step.
"""

import time
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from foldwise.config.options import Config
from foldwise.core.console import say, warn
from foldwise.core.errors import FoldwiseError, NewerFormat, UsageError
from foldwise.core.files import PARTIAL, digest, disk_errors, rename_durably
from foldwise.engine.checkpoint import storage
from foldwise.engine.checkpoint.weights import load_exactly
from foldwise.engine.parallel import ranks
from foldwise.engine.process import stopping
from foldwise.engine.run.active import RunFiles
from foldwise.engine.step.ema import EMA
from foldwise.engine.step.progress import Progress
from foldwise.store.migrations import FORMAT
from foldwise.store.plan import Action
from foldwise.store.run_folder import RunFolder, state_step

_STATES_KEPT = 2


class Saver:
    """Saves and restores the model, its average, the progress, and any named `parts` that have a `state_dict`."""

    def __init__(
        self, cfg: Config, files: RunFiles, progress: Progress, net: nn.Module, ema: EMA, **parts: Any
    ) -> None:
        self._cfg, self._files, self._progress, self._net, self._ema = cfg, files, progress, net, ema
        self._parts, self._folder = parts, files.folder
        self._experiment = digest(files.manifest.parts.weights)
        self._saved_at = time.monotonic()
        self._copies: dict[Any, Any] = {}  # of this step's tensors, which its state and its best checkpoint share

    def resume(self) -> None:
        """Go on from the newest whole state, if there is one."""
        cfg = self._cfg
        path, state, own = ranks.share(self._find_state() if cfg.rank == 0 else None)
        if self._files.claim.plan.action is Action.RESUME:
            cfg.neptune_run.load_state_dict(state["log"] if own else {"size": 0, "step": 0, "line": {}})
        if state is None:
            return
        load_exactly(self._net, state.get("raw_model", state["model"]), path)
        self._ema.load(state["model"])
        self._progress.load_state_dict(state["progress"])
        self._progress.position = self._progress.position * state["batch_size"] // cfg.batch_size
        self._load_parts(state, path)
        if not own:  # the other run keeps its best checkpoint and its log
            self._progress.forget_best()
            self._progress.evaluated_step = 0 if self._progress.done else self._progress.step
            cfg.neptune_run.start_step(self._progress.step)
            self._save_state(with_last=True)
        streamed = isinstance(cfg.CustomDataset, type) and issubclass(cfg.CustomDataset, IterableDataset)
        if streamed and state["layout"] != self._layout() and not self._progress.epoch_ended:
            warn("The stream is split over other ranks or workers now, so this epoch may repeat or miss items.")
        say(f"Resuming seed {cfg.seed} after step {self._progress.step}, in epoch {self._progress.epoch}.")

    def _find_state(self) -> tuple[Path | None, dict[str, Any] | None, bool]:
        for path in self._folder.states():
            if state := _read_if_whole(path):
                return path, state, True
            self._folder.move_aside([path])
        if start_from := self._files.manifest.start_from:
            source = Path(start_from)
            for path in sorted(source.glob("step*.pth"), reverse=True) if source.is_dir() else [source]:
                state = _read_if_whole(path) if state_step(path.name) is not None else storage.load(path)
                if state and "progress" in state:
                    return path, state, False
            raise UsageError(
                f"{source} is no whole resume state or full checkpoint. For weights, use pretrained_weights."
            )
        if self._files.claim.plan.action is Action.RESUME:
            say(f"Seed {self._cfg.seed} has no whole state to resume from, and trains from the start.")
        return None, None, False

    def _load_parts(self, state: dict[str, Any], path: Path) -> None:
        changed = state["experiment"] != self._experiment
        for name, part in self._parts.items():
            if changed and isinstance(part, torch.optim.lr_scheduler.LRScheduler):
                with warnings.catch_warnings(action="ignore"):  # the new schedule, wound forward
                    for _ in range(self._progress.step - self._progress.skipped):
                        part.step()
            elif isinstance(part, torch.optim.Optimizer):
                _load_optimizer(part, state[name], changed, path)
            elif state.get(name):  # a scaler that was off saved nothing
                part.load_state_dict(state[name])

    def _layout(self) -> list[int]:
        return [self._cfg.world_size, max(1, self._cfg.num_workers)]

    def save_if_due(self) -> None:
        """After each step, on every rank. Saves when it is time, and stops the run if that was asked for."""
        cfg, progress = self._cfg, self._progress
        self._files.writer.check()
        self._copies = {}
        wish = stopping.requested()
        if 0 < cfg.max_hours * 3600 < time.monotonic() - self._files.opened_at and not progress.done:
            wish = f"max_hours ({cfg.max_hours:g})"
        overdue = 0 < cfg.save_minutes * 60 < time.monotonic() - self._saved_at
        everyone = ranks.exchange((wish, overdue))
        stop = next((wish for wish, _ in everyone if wish), None)
        broken = progress.bad_in_a_row >= cfg.max_bad_steps

        milestone = progress.epoch_ended or progress.done or progress.due("val")
        by_steps = cfg.save_steps and progress.step % cfg.save_steps == 0
        if milestone or stop or broken or by_steps or everyone[0][1]:
            self._saved_at = time.monotonic()
            self._save_state(with_last=progress.done or bool((milestone or stop) and not cfg.save_only_last_ckpt))
        if broken:
            raise FoldwiseError(
                f"{progress.bad_in_a_row} steps in a row had a non-finite loss or gradient (max_bad_steps), up to step "
                f"{progress.step}. None was applied, and the state is saved. Check the data for NaN, or lower lr."
            )
        if stop:
            raise stopping.StoppedTogether(
                f"Stopped by {stop} after step {progress.step}, which is saved. {stopping.HOW_TO_GO_ON}"
            )
        if milestone:
            stopping.defer(False)  # nothing is unsaved, so a long evaluation need not be waited for

    def save_evaluated(self, best: bool) -> None:
        """After a validation: the best checkpoint, the kept ones, and the last one if training ends early."""
        cfg, run = self._cfg, self._folder
        paths = [self._files.best_checkpoint] if best and (cfg.save_checkpoint or cfg.final_weights == "best") else []
        if self._progress.stopped_early and cfg.save_checkpoint and cfg.save_only_last_ckpt:
            paths.append(run.checkpoint("last"))
        kept = run.checkpoint(f"step{self._progress.step}")
        if cfg.rank or not (paths or cfg.keep_checkpoints):
            return
        content = self._snapshot(full=bool(paths) and not cfg.save_weights_only)

        def write() -> None:
            for path in paths:
                storage.save(content, path)
            if cfg.keep_checkpoints:
                storage.save(_weights_only(content), kept)
                by_step = sorted(run.path.glob(run.checkpoint("step*").name), key=lambda f: (len(f.name), f.name))
                for old in by_step[: by_step.index(kept) + 1][: -cfg.keep_checkpoints]:
                    old.unlink()

        self._files.writer.submit(write)

    def _save_state(self, with_last: bool) -> None:
        cfg, run = self._cfg, self._folder
        if cfg.rank:
            return
        state = self._snapshot(full=True)

        def write() -> None:
            # The checkpoint first: a run that resumes from its final state does not write it again.
            if with_last and cfg.save_checkpoint:
                storage.save(_weights_only(state) if cfg.save_weights_only else state, run.checkpoint("last"))
            _write_state(run, state)

        self._files.writer.submit(write)

    def _snapshot(self, full: bool) -> dict[str, Any]:
        if not self._copies:
            self._files.writer.wait()  # so that memory holds one copy at most
        weights = self._net.state_dict(keep_vars=True)
        content: dict[str, Any] = {"format": FORMAT, "model": weights}
        if self._ema.decay:
            content |= {"model": self._ema.averaged(weights)} | ({"raw_model": weights} if full else {})
        if full:
            content |= {name: part.state_dict() for name, part in self._parts.items()} | {
                "epoch": self._progress.epoch,
                "progress": self._progress.state_dict(),
                "log": self._cfg.neptune_run.state_dict(),
                "experiment": self._experiment,
                "batch_size": self._cfg.batch_size,
                "layout": self._layout(),
            }
        return storage.plain(content, seen=self._copies)


def _weights_only(content: dict[str, Any]) -> dict[str, Any]:
    return {key: content[key] for key in ("format", "model")}


def _write_state(run: RunFolder, state: dict[str, Any]) -> None:
    partial = run.path / f".{run.resume.name}.{uuid.uuid4().hex[:8]}{PARTIAL}"
    try:
        with disk_errors(run.resume):
            run.resume.mkdir(exist_ok=True)
            path = run.resume / f"step{state['progress']['step']:09d}_{storage.write_checksummed(state, partial)}.pth"
            for old in run.states()[_STATES_KEPT - 1 :]:
                old.unlink()
            rename_durably(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _read_if_whole(path: Path) -> dict[str, Any] | None:
    whole = path.stem.endswith(storage.checksum(path))
    try:
        state = storage.load(path)
    except UsageError as error:
        if whole or isinstance(error, NewerFormat):  # a newer format may be checked in another way
            raise
    else:
        if whole:
            return state
    warn(f"{path} is damaged. Falling back to the state before it.")
    return None


def _load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any], changed: bool, path: Path) -> None:
    """With other settings than the state's, today's rates and decays stay, and only the moments are taken."""
    settings = [dict(group) for group in optimizer.param_groups]
    try:
        optimizer.load_state_dict(state)
        if changed and any(old.keys() - new.keys() for old, new in zip(state["param_groups"], settings, strict=True)):
            raise ValueError("it is of another kind")
    except (ValueError, KeyError) as error:
        raise UsageError(f"The optimizer no longer fits {path}: {error}.") from None
    for group, fresh in zip(optimizer.param_groups, settings, strict=True):
        group |= fresh if changed else {}
    for parameter, moments in optimizer.state.items():
        for name, moment in moments.items():  # fused kernels assume the parameter's memory layout
            if isinstance(moment, torch.Tensor) and moment.ndim == 4 and moment.shape == parameter.shape:
                moments[name] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)
