"""Where training stands: counters, the best evaluation so far, and what is due."""

import math
import time
from collections.abc import Mapping
from dataclasses import InitVar, asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from foldwise.config.options import Config
from foldwise.core.errors import UsageError, did_you_mean
from foldwise.predictions.direction import higher_is_better
from foldwise.store.records import TrainingSummary

if TYPE_CHECKING:
    from foldwise.engine.step.feed import Step


@dataclass
class Progress:
    config: InitVar[Config]
    step: int = 0  # skipped ones too
    skipped: int = 0
    bad_in_a_row: int = 0
    samples: int = 0
    epoch: int = 0
    position: int = 0
    epoch_ended: bool = False
    evaluated_step: int = 0
    loss_sum: float = 0.0  # this epoch's
    loss_weight: float = 0.0
    monitored: str | None = None
    higher_is_better: bool = True
    history: list[float] = field(default_factory=list)
    best: float | None = None
    best_epoch: int | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0
    seconds: float = 0.0

    def __post_init__(self, config: Config) -> None:
        self._cfg = config
        self._clock = time.monotonic()

    def advance(self, step: "Step", figures: Mapping[str, float], applied: bool, scaler: Any) -> None:
        self.step += 1
        self.samples += step.samples
        self._cfg.curr_step = self.samples
        if self.epoch != self._cfg.curr_epoch:
            self.loss_sum = self.loss_weight = 0.0
        self.epoch, self.position, self.epoch_ended = self._cfg.curr_epoch, step.position, step.ends_epoch
        if applied:
            self.bad_in_a_row = 0
            self.loss_sum += figures["loss"] * figures["batch_weight"]
            self.loss_weight += figures["batch_weight"]
        else:
            self.skipped += 1
            backing_off = scaler.get_scale() > 1 and math.isfinite(figures["loss"])  # fp16 is still finding its scale
            self.bad_in_a_row += not backing_off
        now = time.monotonic()
        self.seconds, self._clock = self.seconds + now - self._clock, now

    @property
    def epoch_loss(self) -> float:
        return self.loss_sum / self.loss_weight if self.loss_weight else math.nan

    @property
    def stopped_early(self) -> bool:
        return 0 < self._cfg.early_stopping <= self.evaluations_since_best

    @property
    def out_of_steps(self) -> bool:
        if self._cfg.max_steps:
            return self.step >= self._cfg.max_steps
        return self.epoch + self.epoch_ended >= self._cfg.epochs

    @property
    def done(self) -> bool:
        return self.out_of_steps or self.stopped_early

    def _every(self, epochs: int) -> bool:
        return self.epoch_ended and epochs > 0 and (self.epoch + 1) % epochs == 0

    def due(self, stage: str) -> bool:
        """Whether "val" or "train_val" is to be evaluated now."""
        cfg = self._cfg
        if self.step == self.evaluated_step or not getattr(cfg, stage):
            return False
        if stage == "train_val":
            return self._every(cfg.eval_train_epochs)
        by_steps = cfg.eval_steps > 0 and self.step % cfg.eval_steps == 0
        return self.out_of_steps or self._every(cfg.eval_epochs) or by_steps

    @property
    def metric_due(self) -> bool:
        return self.out_of_steps or (self.epoch + 1) % self._cfg.calc_metric_epochs == 0

    def record(self, figures: Mapping[str, float]) -> bool:
        """Take a validation's figures, and say whether they are the best so far."""
        self.evaluated_step = self.step
        cfg = self._cfg
        name = self._monitored(figures)
        if name is None:
            return False
        higher = higher_is_better(cfg, name)
        label = f"{name} ({cfg.metric})" if name == "score" else name
        if (label, higher) != (self.monitored, self.higher_is_better):  # first, or changed while the run was stopped
            self.forget_best()
            self.monitored, self.higher_is_better = label, higher
        value = figures[name]
        if math.isfinite(value):
            self.history.append(value)
            if self.best is None or (value > self.best if higher else value < self.best):
                self.best, self.best_epoch, self.best_step = value, self.epoch, self.step
                self.evaluations_since_best = 0
                return True
        self.evaluations_since_best += 1
        return False

    def _monitored(self, figures: Mapping[str, float]) -> str | None:
        cfg = self._cfg
        metric_skipped = cfg.calc_metric and not cfg.simple_eval and not self.metric_due
        if cfg.monitor:
            name = cfg.monitor if cfg.monitor in figures else cfg.monitor.removeprefix("val_")
            if name not in figures and not metric_skipped:
                known = [f"val_{key}" for key in figures]
                raise UsageError(
                    f"monitor is {cfg.monitor}, but the evaluation gives {', '.join(known) or 'no figure'}."
                    + did_you_mean(cfg.monitor, known)
                )
            return name if name in figures else None
        if "score" in figures:
            return "score"
        if metric_skipped or (self.monitored or "").startswith("score"):
            return None
        if "loss" not in figures and (cfg.early_stopping or cfg.final_weights == "best"):
            raise UsageError("early_stopping and final_weights=best need a score or a validation loss.")
        return "loss" if "loss" in figures else None

    def forget_best(self) -> None:
        self.best = self.best_epoch = self.best_step = None
        self.history, self.evaluations_since_best = [], 0

    def summary(self) -> TrainingSummary:
        """Training's part of the result file."""
        best = sorted(self.history, reverse=self.higher_is_better)[: self._cfg.report_best]
        return TrainingSummary(
            steps=self.step - self.skipped,
            skipped_steps=self.skipped,
            samples=self.samples,
            last_epoch=self.epoch,
            stopped_early=self.stopped_early and not self.out_of_steps,
            best=self.best,
            best_epoch=self.best_epoch,
            best_step=self.best_step,
            train_seconds=round(self.seconds, 3),
            mean_of_best=sum(best) / len(best) if best else None,
        )

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self.bad_in_a_row %= self._cfg.max_bad_steps  # a run that they stopped gets another chance
        self._cfg.curr_epoch, self._cfg.curr_step = self.epoch, self.samples
