"""From gathered outputs to predictions, scores and the submission. Rank 0 does the work, and all hear the verdict."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from foldwise.config.options import Config
from foldwise.config.plugins import submission_writer
from foldwise.core.console import warn
from foldwise.core.errors import UsageError
from foldwise.core.tables import write_table
from foldwise.engine.evaluate.loader import EvalLoader, Kept, join_outputs
from foldwise.engine.parallel import ranks
from foldwise.engine.process.seeding import reseed
from foldwise.engine.run.active import RunFiles
from foldwise.predictions.metrics import as_scores
from foldwise.predictions.submission import make_submission
from foldwise.predictions.table import is_predictions


class Scorer:
    def __init__(self, cfg: Config, files: RunFiles, postprocess: Any, calc_metric: Callable[..., Any]) -> None:
        self._cfg, self._files, self._calc_metric = cfg, files, calc_metric
        self._pipeline = getattr(postprocess, "post_process_pipeline", None)

    def __call__(
        self, loader: EvalLoader, kept: list[Kept], final: bool = True, metric: bool = True
    ) -> dict[str, float]:
        """The mean losses and the metric's figures. A `final` evaluation's outputs and predictions are saved."""
        cfg, figures = self._cfg, None
        if cfg.rank == 0:
            if not kept:
                raise UsageError(f"The {loader.stage} stream gave no items.")
            stage, cfg.curr_stage = cfg.curr_stage, loader.stage
            reseed((cfg.seed, loader.stage, "score"))
            outputs, losses = join_outputs(cfg, kept)
            with self._files.noting_metric_failure():
                if loader.stage == "test":
                    figures = self._test(loader.dataset, outputs, losses)
                else:
                    figures = losses | self._validate(loader, outputs, final and loader.stage == "val", metric)
            cfg.curr_stage = stage
        return ranks.share(figures)

    def _validate(self, loader: EvalLoader, outputs: dict[str, Any], save: bool, metric: bool) -> dict[str, float]:
        cfg = self._cfg
        metric = metric and cfg.calc_metric
        if cfg.simple_eval or not (save or metric):
            return {}
        if save and cfg.save_val_data:
            self._files.save_outputs("val", outputs)
        df = _table_of(loader.dataset)
        predictions = self._postprocess(outputs, df, "val" if save else None)
        prefix = "val" if loader.stage == "val" else cfg.pre_train_val
        return as_scores(self._calc_metric(cfg, predictions, df, prefix)) if metric else {}

    def _test(self, dataset: Any, outputs: dict[str, Any], losses: dict[str, float]) -> dict[str, float]:
        cfg, df = self._cfg, _table_of(dataset)
        self._files.save_outputs("test", outputs)
        labelled = self._files.tables.test_has_targets(cfg) if cfg.score_test is None else cfg.score_test
        writer = submission_writer(cfg) if cfg.create_submission else None
        submit = cfg.create_submission and not writer
        predictions = figures = None
        if writer:
            writer(cfg, dict(outputs), dataset, "test")
        try:
            if submit or labelled or cfg.id_col:
                predictions = self._postprocess(outputs, df, "test")
        except Exception as error:
            if submit or cfg.score_test:
                raise
            warn(f"No test predictions were made, since post_process_pipeline failed on them: {error!r}")
            return losses if labelled else {}
        if submit:
            write_table(make_submission(cfg, predictions, cfg.sample_submission), self._files.folder.submission)
        try:
            figures = self._calc_metric(cfg, predictions, df, "test") if labelled and cfg.calc_metric else None
        except Exception as error:
            if cfg.score_test:
                raise
            warn(f"The test table has the targets, but the metric failed on it: {error!r}")  # perhaps placeholders
        return losses | as_scores(figures) if labelled else {}

    def _postprocess(self, outputs: dict[str, Any], df: Any, save_as: str | None) -> Any:
        predictions = self._pipeline(self._cfg, outputs, df) if self._pipeline else outputs
        if save_as and is_predictions(self._cfg, predictions):
            write_table(predictions, self._files.folder.predictions(save_as))
        return predictions


def _table_of(dataset: Any) -> Any:
    df = getattr(dataset, "df", None)
    return df.copy() if isinstance(df, pd.DataFrame) else df  # postprocess may change it
