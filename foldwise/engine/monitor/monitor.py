"""What training shows and logs: one bar, a line for each evaluation, the step's figures, and where the time goes."""

import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from torch import nn
from tqdm import tqdm

from foldwise.config.options import Config
from foldwise.core.console import say, warn
from foldwise.engine.monitor.profiling import Profiler
from foldwise.engine.monitor.timing import Stopwatch, in_words
from foldwise.engine.process.device import device_type
from foldwise.engine.step.progress import Progress

if TYPE_CHECKING:
    from foldwise.engine.step.feed import Step

_SECONDS_BETWEEN_DRAWINGS = 0.25
_SECONDS_BETWEEN_LINES = 120  # where there is no bar
_SECONDS_BETWEEN_TIMINGS = 60  # on the console; the log has every epoch's
_SKIPS_TOLD = 3
_FIGURES_SHOWN = 8


def bar_is_shown(cfg: Config) -> bool:
    return cfg.rank == 0 and not cfg.disable_tqdm and cfg.log_level == "info" and sys.stderr.isatty()


class Monitor:
    def __init__(self, cfg: Config, progress: Progress, total_steps: int | None) -> None:
        self._cfg, self._progress, self._log = cfg, progress, cfg.neptune_run
        precision = str(cfg.autocast_dtype or "float32").removeprefix("torch.")
        length = f"{total_steps} steps" if total_steps else f"{cfg.epochs} epoch(s) in steps"
        say(
            f"Training {cfg.name}, {cfg.run_dir.name}, seed {cfg.seed}: {length} "
            f"of {cfg.batch_size * cfg.grad_accumulation * cfg.world_size} items, "
            f"on {cfg.world_size} x {device_type(cfg)} in {precision}."
        )
        self._total, self._first, self._began = total_steps, progress.step, time.monotonic()
        self._spoke_at = self._drawn_at = self._timed_at = self._began
        self._stopwatch, self._period_ends = Stopwatch(cfg), False
        self.lap = self._stopwatch.lap
        self._net = nn.Module()
        self._profiler = Profiler(cfg, progress.step, total_steps) if cfg.profile_steps and not cfg.rank else None
        self._skips_told = 0
        self._bar = tqdm(
            total=total_steps, initial=progress.step, unit="step", dynamic_ncols=True, disable=not bar_is_shown(cfg)
        )

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.update(self._progress.step - self._bar.n)
        self._bar.close()
        if self._profiler:
            self._profiler.stop(self._progress.step)

    def timed(self, steps: Iterable["Step"], net: nn.Module) -> Iterator["Step"]:
        """Hand the steps on, timing the wait for each. A period ends with an epoch or an evaluation."""
        progress, stopwatch = self._progress, self._stopwatch
        self._net = net
        self._between_steps()
        for step in steps:
            stopwatch.begin_step(step.samples)
            yield step
            if self._period_ends:
                self._end_period()
            if not progress.done:
                self._log.end_line()  # here, or it would count as waiting for data
            self.lap("saving")
            self._between_steps()

    def _between_steps(self) -> None:
        if self._profiler:
            self._profiler.between_steps(self._progress.step, self._progress.done)
        self._stopwatch.skip()

    def _log_times(self) -> dict[str, float]:
        cfg = self._cfg
        figures = self._stopwatch.figures() | {
            "effective_batch_size": cfg.batch_size * cfg.grad_accumulation * cfg.world_size,
            "trainable_parameters": sum(p.numel() for p in self._net.parameters() if p.requires_grad),
        }
        self._log.amend({f"time/{key}": round(value, 6) for key, value in figures.items()})
        return figures

    def _end_period(self) -> None:
        self.lap("saving")
        figures = self._log_times()
        self._stopwatch.name_a_slow_loader()
        self._stopwatch.restart()
        if self._progress.done or time.monotonic() - self._timed_at > _SECONDS_BETWEEN_TIMINGS:
            self._timed_at = time.monotonic()
            say(f"Time in epoch {self._progress.epoch}: {in_words(figures)}.")

    def step(self, figures: Mapping[str, float], lr: float, applied: bool) -> None:
        cfg, progress = self._cfg, self._progress
        self.lap("update")
        if cfg.rank:
            return
        ends = progress.epoch_ended or progress.out_of_steps
        if progress.step % cfg.log_steps == 0 or ends or not applied:
            line = {"epoch": progress.epoch, "curr_step": progress.samples, "lr": lr}
            line |= {k: v for k, v in figures.items() if cfg.track_grad_norm or not k.startswith("grad_norm")}
            self._log.write(line | ({} if applied else {"skipped": True}))
        if ends:
            self._log.write({"epoch_loss": progress.epoch_loss})
        self._period_ends = ends or progress.due("val")
        if self._period_ends:
            self._log_times()  # so far, for the resume state that is taken next
        if not applied and progress.bad_in_a_row and self._skips_told < _SKIPS_TOLD:
            self._skips_told += 1
            what = "gradient" if math.isfinite(figures["loss"]) else "loss"
            warn(f"Step {progress.step} is skipped: its {what} is not finite.")

        now = time.monotonic()
        if not self._bar.disable:
            if ends or now - self._drawn_at > _SECONDS_BETWEEN_DRAWINGS:
                self._drawn_at = now
                self._bar.set_description_str(f"epoch {progress.epoch}", refresh=False)
                self._bar.set_postfix_str(f"loss {progress.epoch_loss:.4g}, lr {lr:.2g}", refresh=False)
                self._bar.update(progress.step - self._bar.n)
        elif now - self._spoke_at > _SECONDS_BETWEEN_LINES:
            pace = (now - self._began) / (progress.step - self._first)
            left = f", {tqdm.format_interval((self._total - progress.step) * pace)} left" if self._total else ""
            self._say(f"lr {lr:.2g}{left}")

    def evaluation(self, prefix: str, figures: Mapping[str, float], best: bool = False) -> None:
        progress = self._progress
        self.lap("evaluation")
        self._log.write({"epoch": progress.epoch} | {f"{prefix}_{key}": value for key, value in figures.items()})
        # The score under the metric's own name, and not twice.
        shown = {k: v for k, v in figures.items() if k != "score" or self._cfg.metric not in figures}
        first = sorted(shown, key=lambda key: key not in ("loss", "score", self._cfg.metric))[:_FIGURES_SHOWN]
        self._say("  ".join(f"{prefix}_{key} {shown[key]:.5g}" for key in first) + ("  (best)" if best else ""))
        if prefix == "val" and progress.stopped_early and not progress.out_of_steps:
            say(f"Stopping early: no gain in {progress.evaluations_since_best} evaluation(s).")

    def _say(self, words: str) -> None:
        progress, self._spoke_at = self._progress, time.monotonic()
        say(f"epoch {progress.epoch}  step {progress.step}  loss {progress.epoch_loss:.5g}  {words}")
