"""Masks from `cv` through a blend to a bundle."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from foldwise.predictions.table import Predictions
from recipe_parts import configure
from test_recipe_segment import decoded, mean_dice, read_text

CONFIG = """
from cfg_segment import cfg

cfg.train_df, cfg.test_df = "input/discs/train.csv", "input/discs/test.csv"
cfg.sample_submission = "input/discs/sample_submission.csv"
cfg.target_cols = ["rle"]
cfg.backbone, cfg.pretrained, cfg.decoder_channels, cfg.tile_size = "test_resnet", False, [16, 16], (32, 32)
cfg.epochs, cfg.eval_epochs, cfg.batch_size, cfg.lr, cfg.num_workers, cfg.trackers = 5, 0, 4, 1e-2, 0, []
"""


@pytest.mark.slow
def test_a_bundle_of_a_tuned_blend_submits_what_the_blend_did(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = project / "input/discs"
    cfg = configure("cfg_segment", tmp_path)
    shutil.copytree(tmp_path / "input/sample_segment", data)
    table = read_text(data / "train.csv")
    table.assign(fold=table.index // 8 % 2)[["id", "path", "rle", "fold"]].to_csv(data / "train.csv", index=False)
    project.write("configs/cfg_discs.py", CONFIG)

    project.foldwise("cv", "-C", "cfg_discs", "--seeds", 0, "--name", "tiled")
    project.foldwise("cv", "-C", "cfg_discs", "--seeds", 1, "--name", "resized", "--img_size", 32, "--tta")
    tune = ["--tune", "threshold=0.55:0.9", "--tune", "min_component_size=3,12"]  # neither has its default
    project.foldwise("blend", "output/tiled", "output/resized", "-o", "output/both", "--method", "mean", *tune)
    tuned = json.loads((project / "output/both/blend.json").read_text())["tuned"]
    submission = read_text(project / "output/both/submission.csv")
    assert mean_dice(submission, "rle", data, lambda labels: labels == 1) > 0.85

    runs = sorted((project / "output").glob("*/fold*/predictions_test*.csv"))
    assert len(runs) == 4
    for row, (name, text) in enumerate(submission.itertuples(index=False)):
        mean = np.mean([Predictions.load(file, cfg).frame["rle"][row] for file in runs], axis=0, dtype=float)
        mask = decoded(text, Image.open(data / f"{name}.png").size[::-1])
        assert (mean[mask] > tuned["threshold"] - 0.002).all()
        assert (mean[~mask] > tuned["threshold"] + 0.002).sum() < 3 * tuned["min_component_size"]

    project.foldwise("bundle", "output/both", "-o", tmp_path / "bundle", "--no_trial")
    hidden = tmp_path / "hidden"
    hidden.mkdir()
    for name in ["test.csv", "sample_submission.csv", *read_text(data / "test.csv")["path"]]:
        shutil.copy(data / name, hidden)
    shutil.rmtree(project / "input")
    shutil.rmtree(project / "output")
    flags = ["--test_df", hidden / "test.csv", "--sample_submission", hidden / "sample_submission.csv"]
    project.spawn(tmp_path / "bundle/predict.py", *flags, "-o", "out.csv", env={"HF_HUB_OFFLINE": 1}).wait()
    assert read_text(project / "out.csv").equals(submission)
