"""Competition folders that were not written for foldwise train with its scripts dropped in. See solutions/README.md."""

import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from harness import ROOT, Run, largest_difference


def move_over(project, name):
    """As docs/moving-over.md says."""
    shutil.rmtree(project.root)
    shutil.copytree(ROOT / "tests/solutions" / name, project.root)
    for script in ("train.py", "utils.py", "metrics.py"):
        if not (project / script).exists():
            shutil.copy(ROOT / script, project.root)
    (project / "input").mkdir()


@pytest.fixture
def leaves(project):
    """The sharp images' rows, with the mean colour of what val_aug leaves of each. Rust is red, and scab is blue."""
    pytest.importorskip("albumentations")
    move_over(project, "leaves")
    rng, ids = np.random.default_rng(0), np.arange(72)
    table = pd.DataFrame({"image_id": ids, "rust": ids % 2, "scab": ids // 2 % 2, "fold": ids % 3})
    table["blurry"] = (ids % 11 == 0) * 1
    tints = np.c_[table.scab, 0 * ids, table.rust] * 40 + rng.integers(0, 50, (72, 3))
    images = (rng.integers(40, 120, (72, 12, 12, 3)) + tints[:, None, None]).astype("uint8")
    (project / "input/images").mkdir()
    for number, image in enumerate(images):
        cv2.imwrite(str(project / f"input/images/{number:04d}.png"), image)
    table[:60].to_csv(project / "input/train_folded.csv", index=False)
    table[60:][["image_id", "blurry"]].to_csv(project / "input/test.csv", index=False)
    table[["b", "g", "r"]] = images[:, 2:10, 2:10].mean((1, 2)) / 255 * 8 - 4
    return table[table.blurry == 0]


def leaf_probabilities(rows, weights):
    return expit(rows[["b", "g", "r"]].to_numpy() @ weights["head.weight"].numpy().T + weights["head.bias"].numpy())


def assert_leaf_submission(run, leaves, weights):
    rows, submission = leaves.query("image_id >= 60"), run.table("submission")
    assert submission.image_id.tolist() == rows.image_id.tolist()
    assert submission[["rust", "scab"]].to_numpy() == pytest.approx(leaf_probabilities(rows, weights), abs=1e-5)


def test_a_chain_of_configs_with_albumentations_and_a_metrics_folder(project, leaves):
    outcome = project.train("-C", "cfg_1b", "--seed", 1)
    assert outcome.stderr == ""
    assert "val: 18 sharp images" in outcome.stdout
    run, rows = Run(project / "weights/cfg_1b/fold0"), leaves.query("image_id < 60 and fold == 0")
    truth, expected = rows[["rust", "scab"]].to_numpy(), leaf_probabilities(rows, run.weights())
    assert run.result["steps"] == 3 * (36 // 8)
    assert run.result["score"] == pytest.approx(roc_auc_score(truth, expected))
    assert run.result["score"] > 0.8
    assert run.result["val_loss"] == pytest.approx(log_loss(truth.ravel(), expected.ravel()), abs=1e-5)
    assert run.logged("val/auc_rust")[-1] == pytest.approx(roc_auc_score(truth[:, 0], expected[:, 0]))
    assert len(run.logged("tr/auc_scab")) == 3
    assert run.load("val_data")["logits"].sigmoid().numpy() == pytest.approx(
        expected, abs=1e-5
    )  # as before postprocess
    assert_leaf_submission(run, leaves, run.weights())

    assert "finished already" in project.train("-C", "cfg_1b", "--seed", 1).stdout
    project.write("configs/augmentations.py", (project / "configs/augmentations.py").read_text().replace("= 0", "= 9"))
    assert "train_aug changed" in project.train("-C", "cfg_1b", "--seed", 1).stdout


def test_albumentations_draw_anew_for_each_item_and_alike_with_any_workers(project, leaves):
    project.append(
        "models/mdl_1.py",
        """
        import hashlib
        class Net(Net):
            def forward(self, batch):
                for image in batch["input"] if self.training else []:
                    print("saw", hashlib.md5(image.numpy().tobytes()).hexdigest())
                return super().forward(batch)
        """,
    )
    seen, weights = [], []
    for workers in (0, 2):
        outcome = project.train("-C", "cfg_1a", "--seed", 1, "--num_workers", workers, "--output_dir", workers)
        seen.append([line for line in outcome.stdout.splitlines() if line.startswith("saw")])
        weights.append(Run(project / f"{workers}/fold0").weights())
    assert seen[0] == seen[1]
    assert len(set(seen[0])) == 3 * 32
    assert largest_difference(*weights) == 0


def test_inference_only_from_another_trainers_checkpoint(project, leaves):
    weights = {"head.weight": torch.tensor([[0.0, 1, 2], [3, -1, 0]]), "head.bias": torch.tensor([0.5, -0.5])}
    (project / "published").mkdir()
    checkpoint = {"model": {f"module.{key}": value for key, value in weights.items()}, "epoch": 9, "scaler": None}
    torch.save(checkpoint, project / "published/fold1.pth")
    (project / "input/train_folded.csv").unlink()
    assert project.train("-C", "cfg_infer", "--fold", 1).stderr == ""
    assert_leaf_submission(Run(project / "weights/cfg_infer/fold1"), leaves, weights)


@pytest.fixture
def essays(project):
    """15 essays of 1 to 4 sentences: 7 to train on, which is one step, 5 to validate on and 3 to predict."""
    move_over(project, "essays")
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"essay_id": np.repeat(np.arange(15)[::-1], rng.integers(1, 5, 15))})
    table["sentence_id"] = [f"s{row}" for row in table.index]
    table["text"] = [" ".join(rng.choice(["good", "bad", "very", "dull"], rng.integers(1, 6))) for _ in table.index]
    table["grade"] = table.text.str.count("good") - table.text.str.count("bad")
    table["fold"] = (table.essay_id < 7) * 1
    table.query("essay_id < 12").to_csv(project / "input/train.csv", index=False)
    table.query("essay_id >= 12").drop(columns=["grade", "fold"]).to_csv(project / "input/test.csv", index=False)
    return table


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_groupby_with_several_rows_an_item_and_no_postprocess(project, essays, ranks):
    def counts(rows):
        return np.stack([rows.text.str.count(word) for word in ("good", "bad", "very", "dull")], axis=1)

    train, val, test = (essays.query(rows) for rows in ("essay_id < 7", "7 <= essay_id < 12", "essay_id >= 12"))
    words = np.zeros(4)
    for lr in (0.3, 0.2, 0.1):
        words -= lr * 2 * counts(train).T @ (counts(train) @ words - train.grade.to_numpy()) / len(train)

    outcome = project.train("-C", "cfg_2", "--grad_accumulation", 4 // ranks, ranks=ranks)
    assert (outcome.stderr, outcome.stdout.count("val error")) == ("", 3)
    run = project.run("cfg_2")
    outputs = run.load("val_data")
    assert run.weights()["words.weight"][1:, 0].numpy() == pytest.approx(words, abs=1e-5)
    assert outputs["names"] == val.sentence_id.tolist()
    assert [float(row.sum()) for row in outputs["by_token"]] == pytest.approx(counts(val) @ words, abs=1e-2)
    assert run.result["score"] == pytest.approx(np.abs(counts(val) @ words - val.grade).mean(), abs=1e-5)
    assert (run.result["best"], run.result["val_loss"]) == (min(run.logged("val_score")), None)
    assert run.logged("val/sentences") == [len(val)] * 3
    submission = pd.read_csv(project / "test_submission.csv")
    assert submission.sentence_id.tolist() == test.sentence_id.tolist()
    assert submission.grade.to_numpy() == pytest.approx(counts(test) @ words, abs=1e-5)


@pytest.mark.parametrize(("name", "config"), [("leaves", "cfg_1b"), ("essays", "cfg_2")])
def test_check_passes_them(project, request, name, config):
    request.getfixturevalue(name)
    assert "submission" in project.foldwise("check", "-C", config).stdout


def test_a_stream_with_predictions_goes_through_cv(project):
    move_over(project, "pumps")
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"pump": [f"{row:03d}" for row in range(60)], "fold": np.arange(60) % 2})
    table[["heat", "noise"]] = rng.normal(size=(60, 2))
    table["broken"] = (table.heat + rng.normal(size=60) / 2 > 0) * 1
    train, test = table[:50], table[50:][::-1]
    train.to_csv(project / "input/train.csv", index=False)
    table[50:][["pump", "heat", "noise"]].to_csv(project / "input/test.csv", index=False)
    test[["pump"]].assign(action="keep").to_csv(project / "input/sample_submission.csv", index=False)

    project.write("submission.py", "raise SystemExit('a script to be run by hand')")
    project.foldwise("cv", "-C", "cfg_1")
    heads = np.concatenate([project.run("cfg_1", f"fold{k}").weights()["head.weight"] for k in (0, 1)])
    held_out = expit((train[["heat", "noise"]].to_numpy() * heads[train.fold]).sum(axis=1))
    score = json.loads((project / "output/cfg_1/cv.json").read_text())["score"]
    assert score == pytest.approx(roc_auc_score(train.broken, held_out))
    assert score > 0.8
    actions = np.where(expit(test[["heat", "noise"]].to_numpy() @ heads.T).mean(axis=1) > 0.5, "replace", "keep")
    submission = pd.read_csv(project / "output/cfg_1/submission.csv", dtype=str)
    assert submission.to_dict("list") == {"pump": test.pump.tolist(), "action": actions.tolist()}
