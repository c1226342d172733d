"""What an experiment's runs add up to: the OOF, cv.json and the submission."""

import statistics
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from foldwise.config.options import Config
from foldwise.config.plugins import import_plugin, submission_writer
from foldwise.core.console import warn
from foldwise.core.errors import FoldwiseError, UsageError, first_few
from foldwise.core.files import digest, write_json
from foldwise.core.tables import write_table
from foldwise.predictions.judge import Judge, finite
from foldwise.predictions.submission import make_submission
from foldwise.store.migrations import FORMAT
from foldwise.store.run_folder import REPLACED
from foldwise.store.runs import StoredRun
from foldwise.workflow.experiments import OOF, SUBMISSION, SUMMARY, TEST, Experiment, read_summary
from foldwise.workflow.jobs.project import ProjectSpec


def summarise(experiment: Experiment) -> dict[str, Any]:
    """The content of cv.json: read if that is current, else worked out from the runs. Nothing is written."""
    return experiment.stored_summary or _score(experiment, None)[0]


def write_summary(
    path: Path, identity: str | None = None, source: ProjectSpec | None = None, wanted: Sequence[tuple[int, int]] = ()
) -> dict[str, Any]:
    """Write oof.csv, cv.json, and with a test stage predictions_test.csv and submission.csv.

    `wanted` names the folds and seeds without which it is partial. `source` stands in for the saved one.
    """
    with FileLock(path / ".lock_summary"):  # so the machine that writes last has seen every finished run
        experiment = Experiment.load(path, identity)
        experiment.stored_summary = {}
        if others := [run for run in experiment.left_out if run.result and run.identity != experiment.identity]:
            warn(f"Left out, since their settings, code or data differ: {first_few(run.name for run in others)}.")
        if not _has_oof(experiment):
            warn(
                "No OOF is written, and the score is the mean of the runs' scores. "
                "An OOF needs id_col, and a postprocess that returns a table with that column."
            )
        summary, oof = _score(experiment, source)
        have = {(run.fold, run.seed) for run in experiment.runs}
        summary["missing_runs"] = [{"fold": k, "seed": seed} for k, seed in wanted if k >= 0 and (k, seed) not in have]
        summary["partial"] |= bool(summary["missing_runs"])

        _clear(path, keep_aside=read_summary(path).get("identity") != experiment.identity)
        if oof is not None:
            write_table(oof, path / OOF)
        write_json(path / SUMMARY, summary)
        if experiment.has_test:
            write_table(predictions := experiment.test_predictions(), path / TEST)
            if (submission := submission_of(experiment.config(source), predictions)) is not None:
                write_table(submission, path / SUBMISSION)
    return summary


def submission_of(cfg: Config, predictions: pd.DataFrame) -> pd.DataFrame | None:
    """The submission for averaged predictions, if the config wants one and can make it."""
    if cfg.sample_submission and not cfg.create_submission:
        return None
    if submission_writer(cfg) and not hasattr(import_plugin(cfg, "post_process_pipeline"), "to_submission"):
        warn("No submission is written: create_submission takes one model's outputs. For averages, add to_submission.")
        return None
    return make_submission(cfg, predictions, cfg.sample_submission)


def _clear(path: Path, keep_aside: bool) -> None:
    aside = path / REPLACED / f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**6:06d}"
    for file in (path / name for name in (SUMMARY, OOF, TEST, SUBMISSION) if (path / name).exists()):
        if keep_aside:
            aside.mkdir(parents=True, exist_ok=True)
            file.rename(aside / file.name)
        else:
            file.unlink()


def _has_oof(experiment: Experiment) -> bool:
    """Runs that predict masks or maps save no predictions by id, and then none are missed."""
    return any(run.folder.predictions("val").exists() for run in experiment.runs)


def _score(experiment: Experiment, source: ProjectSpec | None) -> tuple[dict[str, Any], pd.DataFrame | None]:
    cfg, runs = experiment.options, experiment.runs
    in_all_folds = set.intersection(*({run.seed for run in seeds} for seeds in experiment.by_fold.values()))
    folds = {str(fold or 0): _mean_score(seeds) for fold, seeds in experiment.by_fold.items()}
    summary: dict[str, Any] = {
        "format": FORMAT,
        "name": cfg.name,
        "metric": cfg.metric,
        "mode": experiment.mode,
        "score": _mean(folds.values()),
        "pooled": False,
        "metrics": {},
        "folds": folds,
        "seeds": {str(seed): _mean_score(run for run in runs if run.seed == seed) for seed in sorted(in_all_folds)},
        "rows": 0,
        "missing_rows": 0,
        "missing_folds": [],
        "missing_runs": [],
    }
    oof = None
    try:
        if None not in experiment.by_fold and (cfg.train_df or cfg.val_df):
            summary["missing_folds"] = [fold for fold in experiment.truth.folds if fold not in experiment.by_fold]
        if _has_oof(experiment):
            oof = experiment.oof()
            summary |= {"rows": len(oof), **_split_digests(oof, cfg.id_col)}
            joined, rows = experiment.truth.join(oof)
            oof = joined.drop_duplicates(cfg.id_col)
            summary["missing_rows"] = int(experiment.truth.validated[cfg.id_col].nunique()) - len(oof)
            if any("score" in run.final_result.metrics for run in runs):
                summary |= _pooled(experiment, experiment.config(source), joined, rows, sorted(in_all_folds))
    except Exception as error:  # hours of training still get their figures
        cause = error if isinstance(error, FoldwiseError) else f"Scoring the OOF failed with {error!r}."
        warn(f"{cause} So the score of {experiment.path} is the mean of its runs' scores.")
    summary |= {
        "fold_std": _spread(summary["folds"].values()),
        "seed_std": _spread(summary["seeds"].values()),
        "partial": bool(summary["missing_folds"] or summary["missing_rows"]),
        "fingerprint": runs[0].manifest.fingerprint,
        "identity": experiment.identity,
        "runs": experiment.records,
    }
    return summary, oof


def _pooled(
    experiment: Experiment, cfg: Config, oof: pd.DataFrame, rows: pd.DataFrame, seeds: list[int]
) -> dict[str, Any]:
    judge, fold_of = Judge.of(cfg, oof, rows), oof["fold"].to_numpy()
    metrics = {name: finite(value) for name, value in judge.scores().items()}
    if "score" not in metrics:
        raise UsageError("calc_metric gave no score for the OOF.")

    def of_seed(seed: int) -> float | None:
        if len(experiment.runs) == len(experiment.by_fold):
            return metrics["score"]
        return finite(Judge.of(cfg, *experiment.truth.join(experiment.oof(seed))).score())

    scores = {"score": metrics["score"], "pooled": True, "metrics": metrics}
    if len(folds := sorted(set(fold_of))) == len(experiment.by_fold):  # else all folds share one val_df
        scores["folds"] = {str(fold): finite(judge.take(fold_of == fold).score()) for fold in folds}
    return scores | {"seeds": {str(seed): of_seed(seed) for seed in seeds}}


def _split_digests(oof: pd.DataFrame, id_col: str | None) -> dict[str, str]:
    """Equal for two OOFs with the same ids, and with the same ids in the same folds, in whatever order."""
    parts = {"ids": oof[id_col], "split": oof[[id_col, "fold"]]}
    return {key: digest(int(pd.util.hash_pandas_object(part, index=False).sum())) for key, part in parts.items()}


def _mean_score(runs: Iterable[StoredRun]) -> float | None:
    return _mean(None if run.final_result.in_sample else run.final_result.score for run in runs)


def _mean(scores: Iterable[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return statistics.fmean(known) if known else None


def _spread(scores: Iterable[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return statistics.stdev(known) if len(known) > 1 else None
