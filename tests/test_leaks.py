"""Leaks are refused before anything is trained or moved, by the real train.py and `cv`."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from foldwise.cli import main
from foldwise.config.options import Config
from foldwise.core.errors import UsageError
from foldwise.predictions.splits import read_tables
from foldwise.store.leaks.ancestors import record_of_checkpoint
from foldwise.workflow.check.audit import audit_tables
from harness import ROOT, Project
from staged import folder as folder, snapshot, stage

TOY = ("-C", "cfg_toy", "--train_df", "train.csv", "--epochs", 1)


def table(rows=42):
    df = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 4)).round(3), columns=list("abcy"))
    return df.assign(id=[f"r{row}" for row in range(rows)], w=1, fold=np.arange(rows) % 3)


def errors(**options):
    """Of all folds, by the guard that `check` shares with train.py."""
    cfg = Config(**{"train_df": "train.csv", "id_col": "id", "target_cols": "y", "fold": 0} | options)
    return [finding.message for finding in audit_tables(cfg) if finding.level == "error"]


def test_a_checkpoint_passes_its_rows_on_through_copies_and_generations(project):
    table().to_csv(project / "train.csv", index=False)
    project.train(*TOY, "--name", "first", "--save_weights_only")
    torch.save(project.run("first").weights(), project / "renamed.pth")
    shutil.rmtree(project / "output/first")

    # Fold 0 itself would be honest, and is not started.
    refused = project.foldwise("cv", *TOY, "--pretrained_weights", "renamed.pth", status=2)
    assert "Fold 1 would leak: pretrained_weights (renamed.pth) trained on 14 of its 14" in refused.stderr
    assert not list(project.root.glob("output/**/*_seed*.json"))

    other = table().assign(a=0.5, b=np.arange(42), c=-1.5, y=table().y[::-1].to_numpy())
    other.to_csv(project / "other.csv", index=False)
    second = ["--name", "second", "--train_df", "other.csv", "--fold", 1, "--pretrained_weights", "renamed.pth"]
    project.train(*TOY, *second)
    assert project.run("second", "fold1").result["leak"] is None
    shutil.copy(project.run("second", "fold1").file("checkpoint_last", ".pth"), project / "second.pth")
    refused = project.train(*TOY, "--fold", 2, "--resume_from", "second.pth", ranks=2, status="failure")
    assert refused.statuses[0] == 2 and refused.text.count("the run of second.pth trained on 14 of its 14") == 1


def test_remade_folds_move_nothing_and_allow_leak_marks_the_run_for_good(project):
    table().to_csv(project / "train.csv", index=False)
    project.train(*TOY)
    table()[::-1].assign(fold=np.arange(42) // 14, note="new").to_parquet(project / "remade.parquet")
    remade = [*TOY, "--train_df", "remade.parquet"]
    before = snapshot(project / "output")
    assert "the trained run trained on 10 of its 14" in project.train(*remade, "--train", False, status=2).stderr
    assert "10 of its 14" in project.train(*remade, "--resume", "always", "--epochs", 2, status=2).stderr
    assert snapshot(project / "output") == before

    project.train(*remade, "--resume", "always", "--epochs", 2, "--allow_leak")
    assert project.run().result["leak"] == "validation rows seen by the resumed run"
    assert "(with a leak)" in project.train(*remade, "--epochs", 2, "--train", False).stdout
    assert "comes back" in project.train(*TOY).stdout
    assert project.run().result["leak"] is None
    assert "scored again" in project.train(*remade, "--epochs", 2, "--metric", "mae").stdout
    assert project.run().result["leak"] == "validation rows seen by the resumed run"


def test_cv_goes_by_the_rows_of_get_data_and_a_later_group_col_is_heeded(project):
    table().assign(patient=[*range(41), 1], site=np.arange(42) % 2).to_csv(project / "train.csv", index=False)
    filtered = "    tables.train = tables.train[~tables.train.patient.isin(tables.val.patient)]\n    return tables"
    project.edit("utils.py", "    return fw.read_tables(cfg)", f"    tables = fw.read_tables(cfg)\n{filtered}")
    cv = ["cv", *TOY, "--folds", 1, "--group_col"]
    project.foldwise(*cv, "patient")
    assert "Fold 1 shares groups (site)" in project.foldwise(*cv, "site", status=2).stderr
    assert "has finished already" in project.foldwise(*cv, "site", "--allow_leak").stdout
    assert project.run(fold="fold1").result["leak"] == "groups of site on both sides"


def test_a_val_df_of_the_same_rows(folder):
    table().drop(columns="fold").to_csv("train.csv", index=False)
    table().to_csv("val.csv", index=False)
    assert len(errors(val_df="val.csv")) == len(errors(val_df="val.csv", id_col=None)) == 3
    assert errors(val_df="val.csv", allow_leak=True) == []


def test_time_folds(folder):
    days = pd.date_range("2024-01-01", periods=42)
    table().drop(columns="fold").assign(day=days.strftime("%d/%m/%Y")).to_csv("raw.csv", index=False)
    assert main(["folds", "raw.csv", "-o", "train.csv", "-k", "3", "--time", "day"]) == 0
    timed = pd.read_csv("train.csv")
    first, second = errors()  # the last fold has no future
    assert f"Fold 0 would train on {(timed.fold > 0).sum()} rows of its future" in first and "Fold 1" in second
    assert errors(fold_mode="forward") == []

    for day, leaking in (("25/12/2023", 0), ("25/12/2024", 3)):
        pd.concat([timed, timed[:1].assign(id="outside", day=day)]).to_csv("train.csv", index=False)
        assert len(errors(fold_mode="forward")) == leaking
    timed.drop(columns="day").to_csv("train.csv", index=False)
    assert len(errors()) == 2
    timed.assign(fold=np.random.default_rng(0).permutation(timed.fold)).to_csv("train.csv", index=False)
    assert errors() == []
    assert main(["folds", "raw.csv", "-o", "train.csv", "-k", "3"]) == 0
    assert not list(Path().glob("*.json"))


def test_a_model_that_saw_the_future_passes_that_on(project, monkeypatch):
    monkeypatch.chdir(project.root)
    table().drop(columns="fold").assign(day=range(42)).to_csv("raw.csv", index=False)
    assert main(["folds", "raw.csv", "-o", "train.csv", "-k", "3", "--time", "day"]) == 0
    project.train(*TOY, "--fold", 1, "--allow_leak", "--name", "first")
    shutil.copy(project.run("first", "fold1").file("checkpoint_last", ".pth"), "first.pth")
    forward = [*TOY, "--fold", 1, "--fold_mode", "forward", "--pretrained_weights", "first.pth"]
    assert "(first.pth) learnt from the future" in project.train(*forward, status=2).stderr


def test_a_misspelt_group_col_is_refused(project):
    table().assign(patient=range(42)).to_csv(project / "train.csv", index=False)
    assert "group_col is Patient, but" in project.train(*TOY, "--group_col", "Patient", status=2).stderr


def test_pseudo_labels_bring_their_teachers_rows(folder):
    train = table()
    train.to_csv("train.csv", index=False)
    test = table(9).drop(columns=["y", "fold"]).assign(id=list("ABCDEFGHI"), a=7.5)
    test.to_csv("test.csv", index=False)
    teacher = stage(
        "teacher", train[["id", "y", "fold"]], lambda fold: test[["id"]].assign(y=test.b + fold), summed_up=False
    )
    assert main(["pseudo", str(teacher), "-o", "pl"]) == 0
    tables = [f"pl/train_fold{fold}.csv" for fold in range(3)]
    assert errors(train_df=tables) == []
    assert [error[:6] for error in errors(train_df=tables[1])] == ["Fold 0", "Fold 2"]

    pd.read_csv(tables[1]).round(2).to_csv("rounded.csv", index=False)
    assert [error[:6] for error in errors(train_df="rounded.csv")] == ["Fold 0", "Fold 2"]

    shutil.copytree("pl", "released", ignore=shutil.ignore_patterns("*.npz"))  # as 0.1.0 wrote it
    about = Path("released/pseudo.json")
    about.write_text(json.dumps(json.loads(about.read_text()) | {"format": 1}))
    Path(".foldwise").rename("aside")
    assert [error[:6] for error in errors(train_df="released/train_fold1.csv")] == ["Fold 0", "Fold 2"]
    Path("aside").rename(".foldwise")

    edited = pd.read_csv(tables[2])
    edited.assign(y=edited.y.mask(edited.fold < 0, 0.5)).to_csv(tables[2], index=False)
    assert [error[:6] for error in errors(train_df=tables[2])] == ["Fold 0", "Fold 1"]
    pd.read_csv(tables[0])[:-2].drop(columns="is_pseudo").to_parquet("copy.parquet")
    shutil.rmtree("pl")
    assert "Fold 1 would leak: the teachers of the pseudo-labels in copy.parquet" in errors(train_df="copy.parquet")[0]


def test_true_labels_are_not_taken_for_the_hard_pseudo_labels_that_they_equal(folder):
    train = table().assign(y=np.arange(42) % 2)
    train.to_csv("train.csv", index=False)
    test = train[:9].assign(id=list("ABCDEFGHI"), a=7.5, fold=-1)
    test.drop(columns=["y", "fold"]).to_csv("test.csv", index=False)
    teacher = stage("teacher", train[["id", "y", "fold"]], test[["id", "y"]], summed_up=False)
    assert main(["pseudo", str(teacher), "-o", "pl", "--confidence", "0.9"]) == 0
    assert len(errors(train_df="pl/train_fold0.csv")) == 2
    pd.concat([train, test]).to_csv("more.csv", index=False)
    assert errors(train_df="more.csv") == []


def test_pseudo_refuses_folds_that_were_remade(project, monkeypatch, capsys):
    monkeypatch.chdir(project.root)
    table().assign(fold=np.arange(42) % 2).to_csv("train.csv", index=False)
    table(9).drop(columns=["y", "fold"]).assign(id=list("ABCDEFGHI")).to_csv("test.csv", index=False)
    project.foldwise("cv", *TOY, "--test_df", "test.csv")
    table().assign(fold=np.arange(42) // 21).to_csv("train.csv", index=False)
    assert main(["pseudo", "output/cfg_toy", "-o", "pl"]) == 2
    assert "The folds have changed" in capsys.readouterr().err and not Path("pl").exists()


def test_a_list_of_tables_to_join_is_refused_also_when_it_is_as_long_as_the_folds(folder):
    table().assign(fold=np.arange(42) % 2).to_csv("folds.csv", index=False)
    for outside in (table().drop(columns="fold"), table().assign(fold=-1)):
        outside.to_csv("outside.csv", index=False)
        with pytest.raises(UsageError, match=r"outside\.csv, which has no folds"):
            read_tables(Config(train_df=["folds.csv", "outside.csv"], fold=0, rank=0))
    shutil.copy("folds.csv", "outside.csv")
    assert len(read_tables(Config(train_df=["folds.csv", "outside.csv"], fold=0, rank=0)).train) == 21


def test_a_released_checkpoint_has_a_record_while_that_is_sure(tmp_path, monkeypatch, warm_python):
    project = Project(tmp_path / "competition", warm_python)
    shutil.rmtree(project.root)
    with tarfile.open(ROOT / "tests/released/0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(project.root)
    checkpoint = project.run().file("checkpoint_last", ".pth")
    refused = project.train("-C", "cfg_toy", "--fold", 1, "--name", "new", "--pretrained_weights", checkpoint, status=2)
    assert "trained on 14 of its 14" in refused.stderr

    train_df = Path(json.loads(project.run().file("config", ".json").read_text())["train_df"])
    utils = project.run().file("source") / "utils.py"
    for file, old, new in ((train_df, "r1,", "r99,"), (utils, "return fw.read_tables(cfg)", "return mine(cfg)")):
        text = file.read_text()
        assert record_of_checkpoint(checkpoint).tables
        file.write_text(text.replace(old, new))
        assert not record_of_checkpoint(checkpoint).tables
        file.write_text(text)
