"""No command takes a stale run for a current one, and none trains what has been trained. See also test_histories.py."""

import json
import shutil

import pandas as pd
import pytest

from reference import read_trace
from staged import snapshot

TOY = ["-C", "cfg_toy"]
TRACE = {"TOY_TRACE": "trace"}
TABLES = ["--test_df", "input/sample_toy/test_df.csv", "--sample_submission", "input/sample_toy/sample_submission.csv"]
SHIFTED = """
class Net(Net):
    def forward(self, batch):
        output = super().forward(batch)
        return output | {{"preds": output["preds"] + {shift}}}
"""
LATE_IMPORT = """
def late():
    import importlib, sys
    sys.path.insert(0, "src")
    return importlib.import_module("shi" + "fts")
"""
IN_A_WORKER = """
import importlib, sys
sys.path.append("src")
class CustomDataset(CustomDataset):
    def __getitem__(self, index):
        importlib.import_module("la" + "zy")
        return super().__getitem__(index)
"""
WRITES_ITS_MEANS = """
class CustomDataset(CustomDataset):
    def __init__(self, df, cfg, aug=None, mode="train"):
        super().__init__(df, cfg, aug, mode)
        with open("images/means.txt", "w") as file:
            file.write(str(cfg.fold))
"""


def stages(project):
    """Those that the model has run in since the last call."""
    if not (project / "trace").exists():
        return set()
    found = {line["where"] for line in read_trace(project)} & {"forward", "val", "test"}
    (project / "trace").unlink()
    return found


def cv_score(project, *flags):
    project.foldwise("cv", *TOY, "--folds", "0,1", "--jobs", 2, *flags, env=TRACE)
    return json.loads((project / "output/cfg_toy/cv.json").read_text())["score"]


def test_a_predict_key_trains_nothing_and_is_never_pooled_with_its_other_value(project):
    project.append("configs/cfg_toy.py", "cfg.tta, cfg.predict_keys = False, ['tta']")
    project.append("models/mdl_toy.py", SHIFTED.format(shift="self.cfg.tta"))
    plain = cv_score(project)
    stages(project)
    assert cv_score(project, "--tta") > plain + 0.1
    project.foldwise("cv", *TOY, "--folds", 0, env=TRACE)
    summary = json.loads((project / "output/cfg_toy/cv.json").read_text())
    assert [run["fold"] for run in summary["runs"]] == [0]
    assert cv_score(project) == plain
    assert stages(project) == {"val", "test"}


def test_a_changed_metric_needs_no_weights_and_a_failed_one_loses_nothing(project):
    flags = [*TOY, "--save_checkpoint", False]
    project.train(*flags)
    run = project.run()
    first, submission = run.result, run.file("submission", ".csv").read_text()
    project.train(*flags, "--lr", 0.01)
    assert "comes back" in project.train(*flags, "--metric", "mae", env=TRACE).stdout
    assert stages(project) == set()

    truth = pd.read_csv(project / "input/sample_toy/train_df.csv", index_col="id")["y"]
    predicted = run.table("predictions_val").set_index("id")["y"]
    assert run.result["score"] == pytest.approx((predicted - truth).abs().mean(), rel=1e-6)
    assert (run.result["val_loss"], run.result["steps"]) == (first["val_loss"], first["steps"])
    assert run.file("submission", ".csv").read_text() == submission

    before = {file: content for file, content in snapshot(run.folder).items() if "log" not in file.name}
    project.append("metrics.py", "def calc_metric(*_):\n    raise KeyError('a typo')")
    project.train(*flags, "--metric", "mae", status=1)
    assert before.items() <= snapshot(run.folder).items()

    project.edit("metrics.py", "raise KeyError('a typo')", "import os; os.kill(os.getpid(), 9)")
    project.train(*flags, "--metric", "mae", status=-9)
    project.edit("metrics.py", "import os; os.kill(os.getpid(), 9)", "return 0.5")
    project.train(*flags, "--metric", "mae", env=TRACE)
    assert (stages(project), run.result["score"]) == (set(), 0.5)


def test_a_killed_run_comes_back_and_goes_on_also_after_a_kill_on_its_way(project):
    project.train(*TOY, env={"TOY_AT": "forward:40:kill"}, status=-9)
    project.train(*TOY, "--lr", 0.01)
    fold = project.run().folder
    (aside,) = fold.glob("replaced/*")
    assert "Resuming seed 1 after step 7" in project.train(*TOY).stdout
    assert not aside.exists()

    # As if killed while the other one came back, with only its checkpoint in place.
    (other,) = fold.glob("replaced/*")
    returning = other.rename(fold / "replaced/.returning_seed1")
    (fold / "replaced/first").mkdir()
    for entry in list(fold.glob("[!.]*_seed1*")):
        entry.rename(fold / "replaced/first" / entry.name)
    (returning / "checkpoint_last_seed1.pth").rename(fold / "checkpoint_last_seed1.pth")
    for flags in (["--lr", 0.01], []):
        assert "has finished already" in project.train(*TOY, *flags, env=TRACE).stdout
    assert stages(project) == set()


def test_predicting_with_another_of_its_checkpoints_ships_that_one(project):
    project.train(*TOY, "--keep_checkpoints", 2)
    run = project.run()
    plain = run.result["score"]
    project.train(*TOY, "--train", False, "--pretrained_weights", run.file("checkpoint_step7", ".pth"))
    assert run.result["score"] != plain
    project.foldwise("predict", "output/cfg_toy", *TABLES, "-o", "out.csv")
    assert (project / "out.csv").read_text() == run.file("submission", ".csv").read_text()
    project.train(*TOY)
    assert run.result["score"] == plain


@pytest.mark.parametrize(
    ("code", "folder"),
    [
        ("import sys\nsys.path.insert(0, 'src')\nimport shifts\nlate = lambda: shifts", "src"),
        (
            "import os, sys\nsys.path.append(os.path.abspath('../shared'))\nimport shifts\nlate = lambda: shifts",
            "../shared",
        ),
        (LATE_IMPORT, "src"),
    ],
    ids=["src", "outside", "late"],
)
@pytest.mark.slow
def test_a_helper_on_sys_path_is_noticed_saved_and_bundled(project, code, folder):
    project.append("models/mdl_toy.py", code + SHIFTED.format(shift="late().SHIFT"))
    project.write(f"{folder}/shifts.py", "from amounts import SHIFT")
    project.write(f"{folder}/amounts.py", "SHIFT = 0")
    project.train(*TOY)
    submission = project.run().file("submission", ".csv").read_text()
    project.append(f"{folder}/amounts.py", "# a comment")
    cv = ["cv", *TOY, "--folds", 0]
    assert "has finished already" in project.foldwise(*cv).stdout

    project.write(f"{folder}/amounts.py", "SHIFT = 1000")
    project.foldwise("bundle", "output/cfg_toy", "-o", "bundle", "--no_trial")
    project.spawn("bundle/predict.py", *TABLES, "-o", "out.csv").wait()
    assert (project / "out.csv").read_text() == submission
    project.foldwise(*cv, env=TRACE)
    assert "forward" in stages(project)
    assert project.run().result["score"] > 900

    shutil.rmtree(project / folder)
    project.foldwise("predict", "output/cfg_toy", *TABLES, "-o", "out.csv")
    assert (project / "out.csv").read_text() == project.run().file("submission", ".csv").read_text()


def test_folds_of_other_data_are_not_pooled_and_added_files_part_none(project):
    project.append("configs/cfg_toy.py", "cfg.data_folder = 'clean/train'")
    for name in ("clean", "noise"):
        project.write(f"{name}/train/0.png", name)
    project.train(*TOY)
    project.write("clean/train/1.png", "added")
    cv_score(project)
    assert len({line["pid"] for line in read_trace(project, "forward")}) == 1
    summary = project / "output/cfg_toy/cv.json"
    assert len(json.loads(summary.read_text())["runs"]) == 2
    project.foldwise("cv", *TOY, "--folds", 1, "--data_folder", "noise/train")
    assert [run["fold"] for run in json.loads(summary.read_text())["runs"]] == [1]


def test_a_module_that_only_workers_import_is_saved(project):
    project.append("data/ds_toy.py", IN_A_WORKER)
    project.write("src/lazy.py", "")
    project.train(*TOY, "--num_workers", 1)
    assert (project.run().file("source") / "src/lazy.py").exists()
    project.write("src/lazy.py", "EDITED = True")
    assert "the module lazy changed" in project.train(*TOY, "--num_workers", 1).stdout


def test_what_a_dataset_writes_among_its_data_is_output(project):
    project.append("configs/cfg_toy.py", "cfg.data_folder = 'images'")
    project.append("data/ds_toy.py", WRITES_ITS_MEANS)
    project.write("images/0.png", "")
    project.write("images/means.txt", "")
    cv = ["cv", *TOY, "--folds", "0,1", "--jobs", 1]
    assert "from 2 run(s)" in project.foldwise(*cv).stdout
    assert project.foldwise(*cv).stdout.count("has finished already") == 2


PREPARE = """
import shutil
from toy_events import happen
def prepare(cfg):
    happen("prepare", cfg)
    shutil.copy(cfg.raw, cfg.train_df)
"""


@pytest.mark.parametrize("has_a_record", [True, False])
@pytest.mark.slow
def test_prepare_runs_again_when_its_source_changes(project, has_a_record):
    project.train(*TOY, "--name", "makes_the_tables", "--epochs", 1)
    table = pd.read_csv(project / "input/sample_toy/train_df.csv")
    table.to_csv(project / "raw.csv", index=False)
    if not has_a_record:
        table.to_csv(project / "train.csv", index=False)
    project.write("data/prepare_toy.py", PREPARE)
    project.append("configs/cfg_toy.py", "cfg.prepare, cfg.train_df, cfg.raw = 'prepare_toy', 'train.csv', 'raw.csv'")
    project.train(*TOY, env=TRACE)
    project.train(*TOY, "--dropout", 0.1, env=TRACE)
    assert len(read_trace(project, "prepare")) == has_a_record

    assert "typo.csv" in project.train(*TOY, "--raw", "typo.csv", status=1).stderr
    table.assign(y=table.y + 100).to_csv(project / "raw.csv", index=False)
    assert "the data in raw changed" in project.train(*TOY).stdout
    assert project.run().table("predictions_val")["y"].mean() > 20
    (kept,) = project.root.glob("replaced/*/train.csv")
    assert pd.read_csv(kept).equals(table)

    (project / "raw.csv").unlink()
    assert "has finished already" in project.train(*TOY).stdout
