"""A run's folder from its opening to its result file, with the lock, the log and the upload."""

import math
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from foldwise.config.loading import for_fold
from foldwise.config.options import Config
from foldwise.core.console import say, warn
from foldwise.core.errors import FoldwiseError, Stopped, UploadIncomplete, UsageError
from foldwise.core.files import PARTIAL
from foldwise.engine.checkpoint import storage
from foldwise.engine.checkpoint.weights import load_own_weights
from foldwise.engine.parallel import ranks
from foldwise.engine.process import ending
from foldwise.engine.process.seeding import set_seed
from foldwise.engine.run.machines import bring_runs_to_rank_0
from foldwise.predictions.splits import Tables
from foldwise.store.log import RunLog
from foldwise.store.plan import Action, Wanted
from foldwise.store.records import Result, TrainingSummary
from foldwise.store.run_folder import RunFolder, fold_folder, seed_of
from foldwise.store.seeds import lock_a_seed
from foldwise.store.start import Start, start_run, write_settings
from foldwise.sync.views import Views

if TYPE_CHECKING:
    from foldwise.sync.s3 import Mirror

_IMPORTED_AT = time.monotonic()
_SECONDS_TO_UPLOAD_AFTER_A_STOP = 20


class RunFiles:
    """What `open_run` gives. Every rank has one, and only rank 0's writes."""

    def __init__(self, cfg: Config, tables: Tables, claim: Start, mirror: "Mirror | None") -> None:
        self._cfg, self.tables, self.claim, self._mirror = cfg, tables, claim, mirror
        self.folder, self.opened_at = claim.folder, _IMPORTED_AT
        self.writer = storage.Writer(after_each=mirror.poke if mirror else lambda: None)
        self._views: Views | None = None
        self._trained = claim.manifest.trained or TrainingSummary()
        self.manifest = claim.manifest

    @property
    def finished(self) -> bool:
        return self.claim.plan.action is Action.NOTHING

    @property
    def needs_training(self) -> bool:
        return self.claim.plan.action in (Action.TRAIN, Action.RESUME)

    @property
    def has_own_weights(self) -> bool:
        """Whether it predicts again with weights that it trained, which pretrained_weights must not replace."""
        return self.claim.plan.weights is not None

    @property
    def best_checkpoint(self) -> Path:
        """Without save_checkpoint, final_weights=best still needs it until the run ends."""
        return self.folder.checkpoint("best") if self._cfg.save_checkpoint else self.folder.file("best", ".pth")

    def mark_trained(self, summary: TrainingSummary) -> None:
        """From here on, whatever fails, the weights are not trained again."""
        cfg, self._trained = self._cfg, summary
        if cfg.rank:
            return
        self.writer.wait()
        if cfg.save_checkpoint and self.folder.checkpoint(cfg.final_weights).exists():
            self._note(trained=summary, log=cfg.neptune_run.state_dict())

    def _note(self, **facts: Any) -> None:
        self.manifest = replace(self.manifest, **facts)
        self.folder.write_manifest(self.manifest)

    def load_final_weights(self, net: nn.Module) -> bool:
        """Give the model the saved weights that are to make the predictions. False if it has those already."""
        cfg, path = self._cfg, self.claim.plan.weights
        if self.needs_training and cfg.final_weights == "best":
            self.writer.wait()
            path = ranks.share(self.best_checkpoint if self.best_checkpoint.exists() else None)
            if path is None:
                warn("No evaluation had a finite figure, so the last weights stand in for the best.")
        if path:
            load_own_weights(net, path, cfg.rank)
        return path is not None

    def save_outputs(self, stage: str, outputs: dict[str, Any]) -> None:
        storage.save(storage.plain(outputs, copy=False), self.folder.outputs(stage))

    @contextmanager
    def noting_metric_failure(self) -> Iterator[None]:
        """Mending a postprocess or metric makes no other experiment, even where the score picks the weights."""
        try:
            yield
        except Exception:
            if self.needs_training and self._cfg.rank == 0:
                self._note(metric_failed=True)
            raise

    def finish(self, val: Mapping[str, float], test: Mapping[str, float]) -> None:
        """Write the result file, and say how it went and where the files are."""
        cfg, run, manifest, trained = self._cfg, self.folder, self.manifest, self._trained
        if cfg.rank:
            return
        cfg.neptune_run.write({f"final_{key}": value for key, value in val.items()})
        cfg.neptune_run.write({f"test_{key}": value for key, value in test.items()})
        self._close_log()
        result = Result(
            name=str(cfg.name),
            fold=cfg.fold,
            seed=cfg.seed,
            score=_number(val.get("score")),
            metrics={key: _number(value) for key, value in val.items() if key != "loss"},
            val_loss=_number(val.get("loss")),
            test={key: _number(value) for key, value in test.items()},
            in_sample=self.tables.in_sample,
            final_weights=cfg.final_weights,
            training=trained,
            fingerprint=manifest.fingerprint,
            started=_iso(manifest.started),
            ended=_iso(time.time()),
        )
        if manifest.metric_failed:
            self._note(metric_failed=False)
        run.write_result(result)
        self._tidy()
        if trained.skipped_steps:
            warn(f"{trained.skipped_steps} non-finite step(s) were skipped, and {trained.steps} applied.")
        say(f"Finished: {_headline(result)}. The files are in {run.path}, named *_seed{run.seed}.")

    def _close_log(self) -> None:
        self._cfg.neptune_run.flush()
        views, self._views = self._views, None
        if views:
            views.close(failed=ending.unwinding.is_set())

    def _tidy(self) -> None:
        shutil.rmtree(self.folder.resume, ignore_errors=True)
        self.folder.file("best", ".pth").unlink(missing_ok=True)

    def _begin(self) -> None:
        cfg, run = self._cfg, self.folder
        for partial in run.path.glob(f".*_seed{run.seed}.*{PARTIAL.lstrip('.')}"):
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
        if self.finished:
            self._tidy()
            say(
                f"Seed {run.seed} has finished already: {_headline(run.read_result())}. The files are in "
                f"{run.path}. To train it anew, give --resume never."
            )
        else:
            self.manifest = write_settings(cfg, run, self.manifest)
            self._views = Views(cfg, run, self.manifest.id, cfg.neptune_run)
        if self._mirror:
            self._mirror.follow(run)

    def _end_badly(self, error: BaseException) -> None:
        try:
            self.writer.wait()
        except FoldwiseError:
            if isinstance(error, Stopped):  # it must not claim to have saved
                raise
        log = self._cfg.neptune_run
        nothing_done = self.claim.plan.action is Action.TRAIN and log.step <= 1 and not self.folder.states()
        with suppress(FoldwiseError):
            self._close_log()
        if nothing_done and not isinstance(error, Stopped) and (self.claim.moved_to or isinstance(error, UsageError)):
            self.claim.undo()
        if self.manifest.trained and self.needs_training and not isinstance(error, Stopped):
            say("The weights are trained and saved. If the mend is in the dataset or the model, give --train False.")
        if self._mirror:
            try:
                self._mirror.finish(min(_SECONDS_TO_UPLOAD_AFTER_A_STOP, self._cfg.s3_retry_seconds))
            except FoldwiseError as incomplete:
                warn(str(incomplete))


@contextmanager
def open_run(cfg: Config, tables: Tables) -> Iterator[RunFiles]:
    """Settle the seed and hold its folder: a new run, one to resume, or one that is trained already."""
    stages = tables.to_evaluate(cfg)
    if "val" not in stages and cfg.train and (cfg.early_stopping or cfg.final_weights == "best"):
        raise UsageError("early_stopping and final_weights=best need rows to validate on: give --fold or val_df.")
    if not stages and not cfg.train:
        raise UsageError("train is False, and there is nothing to predict: give test_df, val_df or --fold.")
    bring_runs_to_rank_0(cfg)
    claim = lock = mirror = None
    if cfg.rank == 0:
        if cfg.s3_bucket_name:
            mirror = _open_mirror(cfg)
        wanted = Wanted.of(cfg)
        folder, lock = lock_a_seed(cfg, wanted, mirror.runs() if mirror and cfg.seed < 0 else [])
        if mirror:
            mirror.fetch(folder)
        claim = start_run(cfg, wanted, folder)
    files = RunFiles(cfg, tables, ranks.share(claim), mirror)
    _put_on_config(cfg, files.claim)
    known_range = files.manifest.overrides.get("label_range")
    cfg.label_range = cfg.label_range or known_range or tables.label_range(cfg)
    ending.before_sudden_exit.append(files.writer.wait)
    try:
        if cfg.rank == 0:
            files._begin()
        cfg.val = "val" in stages
        ranks.barrier()
        cfg.run_dir.mkdir(parents=True, exist_ok=True)  # on a machine with a disk of its own
        set_seed(cfg.seed)
        yield files
    except BaseException as error:
        ending.begin_to_unwind()
        if cfg.rank == 0:
            files._end_badly(error)
        raise
    else:
        if mirror:
            mirror.finish()
    finally:
        if lock:
            lock.release()


def _open_mirror(cfg: Config) -> "Mirror":
    from foldwise.sync.s3 import Mirror, Unreachable

    try:
        return Mirror(cfg, fold_folder(cfg))
    except Unreachable as outage:
        if RunFolder(fold_folder(cfg), cfg.seed).finished:
            raise UploadIncomplete(
                f"Seed {cfg.seed} has finished, but its upload cannot be completed. {outage}"
            ) from None
        raise


def _put_on_config(cfg: Config, claim: Start) -> None:
    run = claim.folder
    cfg.seed, cfg.run_dir, cfg.assets_dir = run.seed, run.path, run.assets
    cfg.neptune_run = RunLog(run if cfg.rank == 0 else None)
    if claim.plan.action is not Action.PREDICT:
        return
    if claim.manifest.log:  # back to where training ended
        cfg.neptune_run.load_state_dict(claim.manifest.log)
    weights = claim.plan.weights or Path(for_fold(cfg, "pretrained_weights") or "")
    if (seed := seed_of(weights.name)) is None:
        return
    trainer = RunFolder(weights.parent, seed)  # plug-ins see what they saw when that run was validated
    manifest = claim.manifest if claim.plan.weights else trainer.read_manifest()
    trained = (manifest and manifest.trained) or TrainingSummary()
    cfg.curr_epoch, cfg.curr_step = trained.last_epoch, trained.samples
    if trainer.assets.is_dir():
        cfg.assets_dir, cfg.use_assets = trainer.assets, True


def _headline(result: Any) -> str:
    figures = {"score": result.score, "val_loss": result.val_loss, "test score": result.test.get("score")}
    words = [f"{name} {value:.5g}" for name, value in figures.items() if value is not None]
    return (", ".join(words) or "no score") + (" (in-sample)" if result.in_sample else "")


def _number(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _iso(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
