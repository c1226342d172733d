"""Finished experiments whose predictions are given, for what works across runs. Nothing is trained."""

from pathlib import Path

import pytest

from foldwise.core.files import write_json
from foldwise.core.tables import write_table
from foldwise.store.claim import claim_run
from foldwise.store.describe import describe_config
from foldwise.store.sources import copy_sources
from foldwise.workflow.jobs.project import Source
from foldwise.workflow.summary import write_summary
from harness import Project


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A competition folder, as the working folder."""
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, python=None)


def stage(name, oof, test=None, *, seed=0, summed_up=True, **overrides):
    """Lay out output/<name> in the working folder as if cfg_toy, on train.csv, had predicted `oof` and `test`.

    `oof` has a fold column. `test` is a table for all folds, or a function of the fold.
    """
    tables = {"test_df": "test.csv", "sample_submission": "sample.csv"} if test is not None else {}
    overrides = {"name": name, "train_df": "train.csv", "seed": seed} | tables | overrides
    for fold, rows in oof.groupby("fold"):
        cfg = Source(Path.cwd(), "cfg_toy", overrides | {"fold": int(fold)}).load()
        claim, lock = claim_run(cfg, None)
        run = claim.run
        write_json(run.manifest, claim.manifest | {"overrides": cfg.config_overrides})
        write_json(run.config, describe_config(cfg))
        copy_sources(cfg, run.source)
        write_table(rows.drop(columns="fold"), run.predictions("val"))
        if test is not None:
            write_table(test(fold) if callable(test) else test, run.predictions("test"))
        write_json(run.result, {"score": 0.0, "metrics": {"score": 0.0}, "in_sample": False})
        lock.release()
    if summed_up:
        write_summary(run.path.parent)
    return run.path.parent


def snapshot(folder):
    """Every visible file's bytes, to show that nothing has changed."""
    return {file: file.read_bytes() for file in Path(folder).rglob("[!.]*") if file.is_file()}
