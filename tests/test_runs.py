"""Folds, the run folder, and what the same command means the second time."""

import json

import pandas as pd
import pytest
import torch

from harness import Run, largest_difference
from reference import read_trace

TOY = ["-C", "cfg_toy"]
TRACE = {"TOY_TRACE": "trace"}


def folds_seen(project, where):
    return sorted({int(name[1:]) % 3 for line in read_trace(project, where) for name in line["ids"]})


def test_a_run_leaves_the_documented_files_and_a_short_console(project):
    outcome = project.train(*TOY, ranks=2)
    run = project.run()
    assert {"model", "optimizer", "scheduler", "scaler", "epoch"} <= run.load("checkpoint_last").keys()
    assert list(run.weights("best")) == ["backbone.0.weight", "backbone.0.bias", "head.weight", "head.bias"]
    assert [file.name for file in run.folder.glob("val*")] == ["val_data_seed1.pth"]
    wanted = {
        "format",
        "score",
        "metrics",
        "val_loss",
        "steps",
        "skipped_steps",
        "best_epoch",
        "in_sample",
        "fingerprint",
    }
    assert wanted <= run.result.keys()
    assert json.loads(run.file("config", ".json").read_text())["lr"] == 0.05
    assert json.loads(run.file("run", ".json").read_text())["versions"]["torch"] in torch.__version__
    for name in ("train.py", "configs/cfg_toy.py", "data/toy_events.py", "models/mdl_toy.py", "metrics.py"):
        assert (run.file("source") / name).read_text() == (project / name).read_text()
    assert not (run.file("source") / "models/mdl_digits.py").exists()

    outputs, submission = run.load("test_data"), run.table("submission")
    assert submission["id"].tolist() == outputs["ids"][::-1] == [f"t{row}" for row in range(8, -1, -1)]
    assert submission["y"].tolist() == pytest.approx(outputs["preds"].tolist()[::-1], rel=1e-6)
    assert outcome.stderr == ""
    assert "names no data" in outcome.stdout
    assert len(outcome.stdout.splitlines()) <= 8
    assert f"score {run.result['score']:.5g}" in outcome.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "folder", "trained", "validated", "in_sample"),
    [
        (["--fold", 1], "fold1", [0, 2], [1], False),
        (["--fold", -1], "fold-1", [0, 1, 2], [0], True),
        (["--fold", "None"], "holdout", [0, 1, 2], [], False),
        (["--fold", "None", "--val_df", "input/sample_toy/train_df.csv"], "holdout", [0, 1, 2], [0, 1, 2], True),
        (["--fold", 2, "--val_df", "input/sample_toy/train_df.csv"], "fold2", [0, 1], [2], False),
        (["--fold", 1, "--fold_mode", "forward"], "fold1", [0], [1], False),
    ],
)
def test_folds(project, flags, folder, trained, validated, in_sample):
    project.train(*TOY, *flags, env=TRACE)
    assert (folds_seen(project, "forward"), folds_seen(project, "val")) == (trained, validated)
    assert project.run(fold=folder).result["in_sample"] is in_sample


def test_tables_listed_by_fold_and_rows_marked_minus_one(project):
    project.train(*TOY, "--name", "first")
    table = pd.read_csv(project / "input/sample_toy/train_df.csv")
    table.assign(fold=table.fold.replace(2, -1)).to_csv(project / "one.csv", index=False)
    project.train(*TOY, "--fold", 1, "--train_df", "absent.csv,one.csv", env=TRACE)
    assert (folds_seen(project, "forward"), folds_seen(project, "val")) == ([0, 2], [1])


@pytest.mark.parametrize(
    ("flags", "present"),
    [
        (["--save_checkpoint", False, "--final_weights", "best"], ["val_data"]),
        (["--save_val_data", False, "--save_only_last_ckpt"], ["checkpoint_best", "checkpoint_last"]),
        (["--save_weights_only"], ["checkpoint_best", "checkpoint_last", "val_data"]),
    ],
)
def test_save_switches_leave_resuming_alone(project, flags, present):
    project.train(*TOY, *flags, "--test", False, env={"TOY_AT": "forward:40:kill"}, status=-9)
    run = project.run()
    assert run.file("checkpoint_last", ".pth").exists() == ("--save_weights_only" in flags)
    assert "Resuming" in project.train(*TOY, *flags, "--test", False).stdout
    assert sorted(file.name.removesuffix("_seed1.pth") for file in run.folder.glob("*.pth")) == present
    if "--save_weights_only" in flags:
        assert run.load("checkpoint_last").keys() == run.load("checkpoint_best").keys() == {"format", "model"}


def test_a_finished_run_says_so_however_it_is_executed(project):
    project.append(
        "configs/cfg_toy.py",
        """
        class Flip:
            def __init__(self):
                self.axes = {"x", "y", "z"}
        cfg.train_aug, cfg.cache = Flip(), "/a/cache"
        """,
    )
    project.train(*TOY, "--grad_accumulation", 2)
    before = project.run().file("result", ".json").read_bytes()
    (project / "input/sample_toy/train_df.csv").touch()
    execution = ["--num_workers", 1, "--log_steps", 3, "--save_steps", 2, "--cache", "/b/cache", "--s3_secret_key", "k"]
    again = project.train(*TOY, *execution, ranks=2)
    assert "has finished already" in again.stdout
    assert "has finished already" in project.train(*TOY, "--grad_accumulation", 2, cold=True).stdout
    assert project.run().file("result", ".json").read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "edited", "told"),
    [
        (["--lr", 0.01], None, "lr 0.05 -> 0.01"),
        (["--dropout", 0.1], None, "dropout 0.0 -> 0.1"),
        ([], "data/toy_events.py", "data/toy_events.py changed"),
        ([], "input/sample_toy/train_df.csv", "train_df changed"),
        (["--final_weights", "best"], "metrics.py", "metrics.py changed"),
        (["--resume", "never"], None, "resume is never"),
    ],
)
def test_another_experiment_moves_the_earlier_files_aside(project, flags, edited, told):
    project.train(*TOY)
    old = project.run().result
    if edited:
        project.append(edited, "" if edited.endswith(".csv") else "EDITED = True")
    assert told in project.train(*TOY, *flags, env=TRACE).stdout
    (aside,) = project.run().folder.glob("replaced/*")
    assert Run(aside).result == old
    assert Run(aside).weights().keys() == project.run().weights().keys()
    assert read_trace(project, "forward")[0]["seen"] == 0


def test_a_start_that_fails_puts_the_earlier_run_back(project):
    project.train(*TOY)
    old = project.run().result
    assert "fewer than batch_size" in project.train(*TOY, "--batch_size", 100, status=2).stderr
    assert project.run().result == old
    assert "has finished already" in project.train(*TOY).stdout


@pytest.mark.parametrize("seed", [1, -1])
def test_changes_after_training_only_predict_again(project, seed):
    flags = [*TOY, "--seed", seed]
    project.train(*flags)
    run = project.run()
    first, predictions = run.result, run.table("submission")

    project.write(
        "postprocess/pp_stock.py",
        (project / "postprocess/pp_stock.py").read_text().replace('["preds"]', '["preds"] + 1'),
    )
    project.train(*flags, env=TRACE)
    assert run.table("submission")["y"].tolist() == pytest.approx((predictions["y"] + 1).tolist(), abs=1e-6)
    project.train(*flags, "--metric", "mae", env=TRACE)
    assert "mae" in run.result["metrics"]
    project.train(*flags, "--train", False, "--dropout", 0.5, "--final_weights", "best", env=TRACE)

    assert read_trace(project, "forward") == []
    assert run.result["steps"] == first["steps"]
    assert len(list(run.folder.glob("run_seed*"))) == 1
    assert len(list(run.folder.glob("replaced/*/submission_*"))) == 3
    assert [line["step"] for line in run.log] == sorted({line["step"] for line in run.log})


def test_a_bad_submission_leaves_the_rest_saved_and_trains_nothing_twice(project):
    project.append("postprocess/pp_stock.py", "to_submission = lambda cfg, rows: rows")
    project.write("sample.csv", "id,y\nt0,0\nt77,0\n")
    assert (
        "lack these ids of sample.csv: t77" in project.train(*TOY, "--sample_submission", "sample.csv", status=2).stderr
    )
    run = project.run()
    assert len(run.table("predictions_test")) == 9
    assert run.weights()
    assert not run.file("result", ".json").exists()
    project.write("sample.csv", "id,y\nt0,0\n")
    project.train(*TOY, "--sample_submission", "sample.csv", env=TRACE)
    assert (read_trace(project, "forward"), len(run.table("submission"))) == ([], 1)


def test_inference_only_from_pretrained_weights(project):
    assert "no finished run" in project.train(*TOY, "--train", False, status=2).stderr
    project.train(*TOY, "--name", "first")
    first = project.run("first")
    weights = {f"module.{key}": value for key, value in first.weights().items()}
    torch.save({"model": weights}, project / "weights.pth")
    project.train(*TOY, "--train", False, "--pretrained_weights", "weights.pth")
    assert project.run().result["score"] == first.result["score"]
    assert project.run().table("submission").equals(first.table("submission"))

    project.train(*TOY, "--pretrained_weights", "weights.pth", "--lr", 0)
    assert project.run().result["steps"] == 14
    assert largest_difference(project.run().weights(), first.weights()) == 0

    refused = project.train(*TOY, "--name", "first", "--train", False, "--pretrained_weights", "weights.pth", status=2)
    assert "would displace" in refused.stderr
    assert project.run("first").result["steps"] == 14


def test_prepare_runs_once_and_again_after_an_interruption(project):
    project.write(
        "data/prepare_toy.py",
        """
        import sample_toy
        from toy_events import happen
        def prepare(cfg):
            sample_toy.table(3).to_csv(cfg.train_df, index=False)
            happen("prepare", cfg)
            sample_toy.table(42).to_csv(cfg.train_df, index=False)
        """,
    )
    flags = [*TOY, "--prepare", "prepare_toy", "--train_df", "made/train.csv"]
    project.train(*flags, env={"TOY_AT": "prepare:0:kill"}, status=-9)
    jobs = [project.start(*flags, "--fold", fold, env=TRACE, ranks=1 + fold) for fold in (0, 1)]
    for job in jobs:
        job.wait()
    assert len(read_trace(project, "prepare")) == 1
    assert project.run().result["steps"] == 14


def test_after_a_crash_in_the_test_stage_train_false_uses_the_trained_weights(project):
    project.train(*TOY, "--name", "base", "--lr", 0)
    flags = [*TOY, "--pretrained_weights", project.run("base").file("checkpoint_last", ".pth"), "--seed", -1]
    project.train(*flags, env={"TOY_AT": "forward:40:kill"}, status=-9)
    assert "has not finished" in project.train(*flags, "--train", False, status=2).stderr
    assert "give --train False" in project.train(*flags, env={"TOY_AT": "load_test:0:raise"}, status=1).stdout

    project.append("data/ds_toy.py", "MENDED = True")
    project.train(*flags, "--train", False)
    assert project.run().result["score"] == project.run().logged("val_score")[-1] < project.run("base").result["score"]


def test_a_model_that_takes_the_dataset_gets_the_training_one_when_it_only_predicts(project):
    project.append(
        "models/mdl_toy.py",
        """
        class Net(Net):
            def __init__(self, cfg, dataset):
                super().__init__(cfg)
                happen("built", cfg, mode=dataset.mode, rows=len(dataset))
        """,
    )
    project.train(*TOY)
    project.train(*TOY, "--train", False, "--val", False, env=TRACE)
    assert [(line["mode"], line["rows"]) for line in read_trace(project, "built")] == [("train", 28)]


def test_the_fingerprint_sees_helpers_token_counts_and_versioned_paths(project):
    project.append("configs/cfg_toy.py", "cfg.max_token, cfg.weights = 128, '/models/base/1'")
    project.append("data/ds_toy.py", "import augmentations")
    project.append("utils.py", "import helpers")
    for name in ("configs/augmentations.py", "helpers.py"):
        project.write(name, "")
    project.train(*TOY)
    for name in ("configs/augmentations.py", "helpers.py"):
        project.write(name, "EDITED = True")
    told = project.train(*TOY, "--max_token", 512, "--weights", "/models/large/1").stdout.split("are moved to")[1]
    assert all(words in told for words in ("augmentations.py", "helpers.py", "max_token", "'base/1' -> 'large/1'"))


def test_mending_the_submission_trains_nothing_twice_when_the_score_picks_the_weights(project):
    project.write("sample.csv", "id,other\nt0,0\n")
    project.append("postprocess/pp_stock.py", "to_submission = lambda cfg, rows: rows")
    flags = [*TOY, "--final_weights", "best", "--sample_submission", "sample.csv"]
    project.train(*flags, status=2)
    project.append("postprocess/pp_stock.py", "to_submission = lambda cfg, rows: rows.rename(columns={'y': 'other'})")
    project.train(*flags, env=TRACE)
    assert read_trace(project, "forward") == []
    assert "has finished already" in project.train(*flags).stdout


def test_an_unfinished_run_that_is_left_behind_is_named(project):
    project.train(*TOY, "--seed", -1, env={"TOY_AT": "forward:40:kill"}, status=-9)
    advice = f"give --seed {project.run().seed} --resume always"
    assert advice in project.train(*TOY, "--seed", -1, "--lr", 0.01).stdout


def test_a_submission_holds_only_labels_that_exist(project):
    project.train(*TOY, "--name", "makes_the_tables")
    table = pd.read_csv(project / "input/sample_toy/train_df.csv")
    table.assign(y=(table.y > 0) + 1).to_csv(project / "input/sample_toy/train_df.csv", index=False)
    stock = (project / "postprocess/pp_stock.py").read_text()
    project.write("postprocess/pp_stock.py", stock.replace('["preds"]', '["preds"] * 100 - 150'))
    project.train(*TOY, "--metric", "qwk")
    assert set(project.run().table("submission")["y"]) == {1, 2}
    project.foldwise(
        "predict",
        "output/cfg_toy",
        "--test_df",
        "input/sample_toy/test_df.csv",
        "--sample_submission",
        "input/sample_toy/sample_submission.csv",
        "-o",
        "again.csv",
    )
    assert (project / "again.csv").read_text() == project.run().file("submission", ".csv").read_text()
