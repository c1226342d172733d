"""The image recipe, and the digits recipe's promise."""

import importlib.util

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from foldwise import UsageError
from harness import ROOT, largest_difference

pytestmark = pytest.mark.slow

IMAGE = ["-C", "cfg_image", "--fold", 0, "--seed", 0, "--trackers", "None"]


@pytest.fixture(scope="module")
def read_image():
    spec = importlib.util.spec_from_file_location("read_image", ROOT / "data/ds_parts/image_files.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.read_image


def test_digits_reach_098_under_torchrun_on_two_ranks(project):
    project.start_torchrun("-C", "cfg_digits", "--fold", 0, "--seed", 0, ranks=2).wait()
    run = project.run("cfg_digits")
    assert run.result["score"] >= 0.98

    from sklearn.datasets import load_digits

    submission = run.table("submission")
    assert submission["id"].equals(pd.read_csv(project / "input/sample_digits/sample_submission.csv", dtype=str)["id"])
    assert (load_digits().target[submission["id"].astype(int)] == submission["label"]).mean() >= 0.97


def test_classes_are_learnt_on_two_ranks_and_predicted_without_the_training_table(project):
    project.train(*IMAGE, "--mixup", 0.2, "--tta", "--erase", 0.1, "--batch_size", 16, "--epochs", 7, ranks=2)
    run = project.run("cfg_image")
    assert run.result["score"] > 0.9

    sample = project / "input/sample_image"
    (sample / "train.csv").unlink()
    weights = ["--pretrained_weights", run.file("checkpoint_last", ".pth"), "--tta", "--pretrained", True]
    project.train(*IMAGE, "--name", "again", "--train", False, "--val", False, *weights, "--batch_size", 16)
    assert project.run("again").table("predictions_test").equals(run.table("predictions_test"))
    assert set(run.table("submission")["label"]) == {"disc", "cross", "frame"}


@pytest.mark.parametrize(
    ("task", "targets", "metric", "least"),
    [("multilabel", "red,round", "roc_auc", 0.9), ("regression", "radius,red", "r2", 0.4)],
)
def test_ones_own_table_with_other_targets_and_gaps(project, task, targets, metric, least):
    project.write(
        "make.py",
        "import pathlib\nfrom data.ds_samples.sample_image import make_sample\nmake_sample(pathlib.Path('pictures'))",
    )
    (project / "pictures").mkdir()
    project.spawn("make.py").wait()
    table = pd.read_csv(project / "pictures/train.csv", dtype={"id": str}).drop(columns="path")
    table.assign(red=table.red.mask(table.index % 7 == 0)).to_csv(project / "mine.csv", index=False)

    own = ["--train_df", "mine.csv", "--data_folder", "pictures", "--image_col", "id", "--image_suffix", ".png"]
    small = ["--backbone", "test_resnet", "--pretrained", False, "--img_size", 32, "--crop_scale", 1, "--lr", 5e-3]
    flags = ["--task", task, "--target_cols", targets, "--metric", metric, "--epochs", 7, "--num_workers", 0]
    assert "sample" not in project.train(*IMAGE, *own, *small, *flags).stdout.replace("samples", "")
    assert project.run("cfg_image").result["score"] > least


def test_cached_images_are_read_once_and_give_the_same_run(project):
    project.append(
        "data/ds_parts/image_files.py", "read_image = lambda *both, read=read_image: print('read') or read(*both)"
    )
    flags = [*IMAGE, "--epochs", 2, "--data_sample", 32, "--num_workers", 0, "--val", False, "--test", False]
    reads = [project.train(*flags, "--name", f"cache{on}", "--cache_images", on).stdout.split() for on in (0, 1)]
    assert [words.count("read") for words in reads] == [64, 32]
    assert largest_difference(project.run("cache0").weights(), project.run("cache1").weights()) == 0


def test_data_that_is_named_and_missing_is_an_error(project):
    assert (
        "train_df is mine.csv, which does not exist" in project.train(*IMAGE, "--train_df", "mine.csv", status=2).stderr
    )


@pytest.mark.parametrize(
    ("pixel", "channels", "expected"),
    [
        (np.uint8([51]), 3, [0.2, 0.2, 0.2]),
        (np.uint16([257]), 1, [257 / 65535]),
        (np.uint8([255, 0, 51]), 3, [0.2, 0, 1]),
        (np.uint16([0, 0, 65535]), 1, [0.299]),
        (np.uint8([0, 0, 255, 51]), 3, [1, 0.8, 0.8]),
        (np.uint8([0, 0, 255, 51]), 4, [1, 0, 0, 0.2]),
        (np.uint8([51]), 4, [0.2, 0.2, 0.2, 1]),
    ],
)
def test_grey_colour_alpha_and_16_bits(read_image, tmp_path, pixel, channels, expected):
    cv2.imencode(".png", np.tile(pixel, (2, 3, 1)))[1].tofile(tmp_path / "é.png")
    assert read_image(tmp_path / "é.png", channels) == pytest.approx(np.tile(expected, (2, 3, 1)), abs=1e-6)


def test_a_photo_is_turned_upright(read_image, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "photo.jpg", exif=exif)
    assert read_image(tmp_path / "photo.jpg", 3).shape == (8, 4, 3)


@pytest.mark.parametrize("kept", [None, 0, 0.5])
def test_a_missing_empty_or_truncated_image_is_named(read_image, tmp_path, kept):
    whole = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 255, (64, 64, 3), dtype=np.uint8))[1].tobytes()
    if kept is not None:
        (tmp_path / "bad.jpg").write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(UsageError, match=r"bad\.jpg"):
        read_image(tmp_path / "bad.jpg", 3)
