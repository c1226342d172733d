"""When resume states and checkpoints are saved, and the stop that follows a save.

A state is taken before an evaluation and not after it, so that a failing metric never costs a step.
"""

import time
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from foldwise.config.options import Config
from foldwise.core.console import say, warn
from foldwise.core.errors import FoldwiseError
from foldwise.engine.checkpoint import storage
from foldwise.engine.checkpoint.content import Content, TrainingState, weights_only, with_trained_rows, with_weights
from foldwise.engine.checkpoint.encoding import Encoder, NotSaved
from foldwise.engine.checkpoint.states import FoundState, find_state, write_state
from foldwise.engine.process.lifecycle import process
from foldwise.engine.process.signals import HOW_TO_GO_ON, StoppedTogether
from foldwise.engine.run.active import ActiveRun
from foldwise.engine.step.ema import EMA
from foldwise.engine.step.progress import Progress
from foldwise.store.plan import Action
from foldwise.store.run_folder import RunFolder

_EMPTY_LOG = {"size": 0, "step": 0, "line": {}}


class Saver:
    """Saves and restores the model, its average, the progress, and any named `parts` that have a `state_dict`."""

    def __init__(self, cfg: Config, run: ActiveRun, progress: Progress, net: nn.Module, ema: EMA, **parts: Any) -> None:
        self._cfg = cfg
        self._run = run
        self._progress = progress
        self._state = TrainingState(cfg, run.manifest.settings_checksum, net, ema, progress, run.log, parts)
        self._saved_at = time.monotonic()
        self._milestone = 0  # the latest step that ended an epoch or came before an evaluation, and so was saved
        self._encoder = Encoder(restorable=True)  # a step's state and its best checkpoint share its copies
        self._not_saved: set[str] = set()
        self._weights = run.watch_weights(net)
        process.signals.defer_while(lambda: progress.steps_begun > self._milestone)

    def resume(self) -> None:
        """Go on from the newest whole state, if there is one."""
        cfg, run, progress = self._cfg, self._run, self._progress
        found: FoundState | None = None
        if cfg.rank == 0:
            found = find_state(run.folder, run.manifest.start_from)
        found = process.ranks.broadcast(found)

        if run.plan.action is Action.RESUME:
            if found and found.is_own:
                run.log.load_state_dict(found.content["log"])
            else:
                run.log.load_state_dict(_EMPTY_LOG)
            if found is None:
                say(f"Seed {cfg.seed} has no whole state to resume from, and trains from the start.")
        if found is None:
            return

        self._state.restore(found.content, found.path)
        self._weights.note_saved(found.content["model"])
        if not found.is_own:  # the other run keeps its best checkpoint and its log
            # A state comes before its step's evaluation, which ReduceLROnPlateau has yet to hear of.
            progress.forget_evaluations(keep_one_that_is_due=self._state.plateau is not None)
            run.log.start_step(progress.step)
            self._save_state(with_checkpoint=True)
        streamed = isinstance(cfg.CustomDataset, type) and issubclass(cfg.CustomDataset, IterableDataset)
        if streamed and found.content["layout"] != self._state.layout and not progress.epoch_ended:
            warn("The stream is split over other ranks or workers now, so this epoch may repeat or miss items.")
        say(f"Resuming seed {cfg.seed} after step {progress.step}, in epoch {progress.epoch}.")

    def save_if_due(self) -> None:
        """After each step, on every rank. Saves when it is time, and stops the run if that was asked for."""
        cfg, progress = self._cfg, self._progress
        self._run.writer.check()
        if self._encoder.holds_copies:
            self._encoder = Encoder(restorable=True)
        stop_reason, overdue = self._agree_on_stop_and_clock()
        diverged = progress.bad_in_a_row >= cfg.max_bad_steps
        milestone = progress.epoch_ended or progress.done or progress.due("val")
        by_steps = cfg.save_steps > 0 and progress.step % cfg.save_steps == 0

        if milestone or stop_reason:
            self._save_state(with_checkpoint=progress.done or not cfg.save_only_last_ckpt)
            if cfg.rank == 0:
                self._weights.note_saved(self._state.content(full=False)["model"])
        elif diverged or by_steps or overdue:
            self._save_state(with_checkpoint=False)

        if diverged:
            raise FoldwiseError(
                f"{progress.bad_in_a_row} steps in a row had a non-finite loss or gradient (max_bad_steps), up to step "
                f"{progress.step}. None was applied, and the state is saved. Check the data for NaN, or lower lr."
            )
        if stop_reason:
            raise StoppedTogether(
                f"Stopped by {stop_reason} after step {progress.step}, which is saved. {HOW_TO_GO_ON}"
            )
        if milestone:  # nothing is unsaved, so a signal need not wait for a long evaluation
            self._milestone = progress.step
            process.signals.stop_if_received()

    def save_evaluated(self, best: bool) -> None:
        """After a validation: the best checkpoint, the kept ones, and the last one if training ends early."""
        cfg, folder, step = self._cfg, self._run.folder, self._progress.step
        if cfg.rank > 0:
            return
        if self._progress.stopped_early and cfg.save_checkpoint and cfg.save_only_last_ckpt:
            last = self._snapshot(full=not cfg.save_weights_only)
            self._weights.note_saved(last["model"])
            self._run.writer.submit(lambda: storage.save(last, folder.checkpoint("last")))

        save_best = best and (cfg.save_checkpoint or cfg.final_weights == "best")
        if not (save_best or cfg.keep_checkpoints):
            return
        evaluated = self._snapshot_as_evaluated(full=save_best and not cfg.save_weights_only)

        def write() -> None:
            if save_best:
                storage.save(evaluated, self._run.best_checkpoint)
            if cfg.keep_checkpoints:
                _keep_latest(folder, step, weights_only(evaluated), cfg.keep_checkpoints)

        self._run.writer.submit(write)

    def _agree_on_stop_and_clock(self) -> tuple[str | None, bool]:
        """Why any rank wants to stop, and whether save_minutes have passed on rank 0."""
        cfg, now = self._cfg, time.monotonic()
        reason = process.signals.received
        if 0 < cfg.max_hours * 3600 < now - process.started_at and not self._progress.done:
            reason = f"max_hours ({cfg.max_hours:g})"
        overdue = 0 < cfg.save_minutes * 60 < now - self._saved_at
        by_rank = process.ranks.exchange((reason, overdue))
        _, overdue_on_rank_0 = by_rank[0]
        for reason, _ in by_rank:
            if reason:
                return reason, overdue_on_rank_0
        return None, overdue_on_rank_0

    def _save_state(self, with_checkpoint: bool) -> None:
        cfg, folder = self._cfg, self._run.folder
        self._saved_at = time.monotonic()
        if cfg.rank > 0:
            return
        state = checkpoint = self._snapshot(full=True)
        if cfg.save_weights_only:
            checkpoint = weights_only(state)

        def write() -> None:
            # The checkpoint first: a run that resumes from its final state does not write it again.
            if with_checkpoint and cfg.save_checkpoint:
                storage.save(checkpoint, folder.checkpoint("last"))
            write_state(folder, state)

        self._run.writer.submit(write)

    def _snapshot(self, full: bool) -> Content:
        if not self._encoder.holds_copies:
            self._run.writer.wait()  # so that memory holds one copy at most
        content = self._encoder.encode(self._state.content(full))
        for kind in self._encoder.not_saved - self._not_saved:
            self._not_saved.add(kind)
            warn(f"{NotSaved(kind)} As it is, this run cannot be resumed.")
        return with_trained_rows(content)

    def _snapshot_as_evaluated(self, full: bool) -> Content:
        evaluated = self._weights.unsaved_copy
        if evaluated is None:
            return self._snapshot(full)
        self._encoder = Encoder(restorable=True)  # the weights have changed in place since they were copied
        return with_weights(self._snapshot(full), evaluated)


def _keep_latest(folder: RunFolder, step: int, weights: Content, count: int) -> None:
    newest = folder.checkpoint(f"step{step}")
    storage.save(weights, newest)
    kept = folder.path.glob(folder.checkpoint("step*").name)
    by_step = sorted(kept, key=lambda file: (len(file.name), file.name))
    up_to_newest = by_step[: by_step.index(newest) + 1]  # later ones are from before a resume, and get written again
    for old in up_to_newest[:-count]:
        old.unlink()
