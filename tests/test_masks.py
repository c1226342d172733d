"""Run-length text, true masks, Dice and IoU, against plain loops and scikit-learn."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from sklearn.metrics import f1_score, jaccard_score

import foldwise as fw
from foldwise.predictions.masks.overlap import mask_scores

RNG = np.random.default_rng(0)
MASK = RNG.random((5, 7)) < 0.4
LABELS = RNG.integers(0, 3, (5, 7)).astype(np.uint8)


def runs_by_loop(mask):
    runs = []
    for number, place in enumerate(np.ndindex(mask.shape[::-1]), start=1):
        if not mask[place[::-1]]:
            continue
        if runs and runs[-2] + runs[-1] == number:
            runs[-1] += 1
        else:
            runs += [number, 1]
    return " ".join(map(str, runs))


def config(**keys):
    cfg = fw.Config()
    vars(cfg).update(id_col="id", **keys)
    return cfg


def score(predicted, cell, columns=None, **keys):
    rows = pd.DataFrame([{"id": "a7", "mask": cell} | (columns or {})])
    return mask_scores(config(**keys), fw.dice, [predicted], rows, "mask")[0]


def test_runs_go_down_the_columns_from_1():
    assert fw.rle_encode([[1, 0, 1], [1, 1, 0]]) == "1 2 4 2"


@pytest.mark.parametrize("shape", [(5, 7), (1, 9), (9, 1), (3, 4, 5)])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_run_length_text_both_ways(shape, share):
    mask = RNG.random(shape) < share
    assert fw.rle_encode(mask) == fw.rle_encode(np.asfortranarray(mask) * 255) == runs_by_loop(mask)
    assert np.array_equal(fw.rle_decode(runs_by_loop(mask), shape), mask)


def test_runs_may_overlap_and_come_in_any_order():
    assert fw.rle_encode(fw.rle_decode("10 2 2 6 3 1 7 2 12 0", (4, 3))) == "2 7 10 2"


@pytest.mark.parametrize("cell", ["", " ", None, np.nan, pd.NA, -1, -1.0, " -1"])
def test_empty_cells_are_empty_masks(cell):
    assert np.array_equal(fw.read_mask(config(), cell, (2, 3)), np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("text", "told"),
    [("5 3", "pixel 7.*2 x 3"), ("1 2 3", "pairs"), ("0 2", "from 1"), ("1 -2", "whole"), ("2 " + "9" * 30, "2 x 3")],
)
def test_bad_runs_are_refused(text, told):
    with pytest.raises(fw.UsageError, match=told):
        fw.rle_decode(text, (2, 3))


def test_probabilities_are_not_encoded():
    with pytest.raises(fw.UsageError, match="Threshold"):
        fw.rle_encode(np.full((2, 2), 0.1))


@pytest.mark.parametrize("threshold", [0, 0.1, 0.3, 0.5, 0.7, 1, -1])
def test_every_float16_is_thresholded_as_its_value(threshold):
    every = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    for values in [every, every[:0x3C01]]:  # the second runs from 0 to 1
        assert np.array_equal(fw.to_mask(values, threshold), values.astype(float) > threshold)


@pytest.mark.parametrize(("overlap", "reference"), [(fw.dice, f1_score), (fw.iou, jaccard_score)])
def test_overlaps_equal_scikit_learns(overlap, reference):
    soft = RNG.random((5, 7))
    assert overlap(soft, MASK, 0.3) == pytest.approx(reference(MASK.ravel(), soft.ravel() > 0.3))
    assert overlap(soft[None], LABELS) == pytest.approx(reference(LABELS.ravel() > 0, soft.ravel() > 0.5))

    by_class = RNG.dirichlet([1, 1, 1], (5, 7)).transpose(2, 0, 1)
    expected = reference(LABELS.ravel(), by_class.argmax(0).ravel(), labels=[1, 2], average="macro")
    assert overlap(by_class, LABELS) == overlap(by_class.argmax(0), LABELS) == pytest.approx(expected)

    channels = np.stack([MASK, LABELS == 1, LABELS == 9])
    predicted = by_class * [[[1]], [[1]], [[0]]]
    columns = channels.reshape(3, -1).T, predicted.reshape(3, -1).T > 0.5
    assert overlap(predicted, channels, channels=True) == pytest.approx(
        reference(*columns, average="macro", zero_division=1)
    )
    assert overlap(np.zeros((5, 7)), np.zeros((5, 7))) == overlap(LABELS * 0, LABELS * 0) == 1
    assert overlap(np.zeros((5, 7)), MASK) == 0


def test_two_classes_obey_the_threshold_as_one_probability_does():
    soft = RNG.random((5, 7))
    assert np.array_equal(fw.to_mask(np.stack([1 - soft, soft]), 0.2, by_class=True), soft > 0.2)
    assert score(np.stack([1 - soft, soft]), fw.rle_encode(soft > 0.2), threshold=0.2) == 1


def test_small_components_go_class_by_class():
    labels = np.array([[1, 0, 0, 1], [0, 1, 2, 0], [0, 0, 0, 0], [2, 2, 0, 1]])
    assert fw.to_mask(labels, min_component_size=2).tolist() == [[1, 0, 0, 0], [0, 1, 0, 0], [0] * 4, [2, 2, 0, 0]]
    assert score((labels > 0) * 0.9, "1 1 6 1 10 1 13 1", min_component_size=3) == 1


def test_true_masks_from_every_kind_of_cell(tmp_path):
    palette = Image.fromarray(LABELS)
    palette.putpalette([0, 0, 0, 200, 0, 0, 0, 0, 200])
    palette.save(tmp_path / "palette.png")
    tifffile.imwrite(tmp_path / "labels.tif", LABELS)
    np.save(tmp_path / "labels.npy", LABELS)
    nibabel.save(nibabel.Nifti1Image(LABELS.astype(np.float32), np.eye(4)), tmp_path / "labels.nii.gz")
    pd.DataFrame({"mask": [LABELS.tolist()]}).to_parquet(tmp_path / "train.parquet")
    nested = pd.read_parquet(tmp_path / "train.parquet")["mask"][0]
    cfg = config(train_df=str(tmp_path / "train.parquet"))
    for cell in ["palette.png", "labels.tif", "labels.npy", "labels.nii.gz", LABELS, nested, str(LABELS.tolist())]:
        assert np.array_equal(fw.read_mask(cfg, cell, ()), LABELS), cell

    Image.fromarray(MASK).save(tmp_path / "bits.png")
    Image.fromarray(MASK * np.uint8(255)).save(tmp_path / "white.png")
    Image.fromarray(MASK * np.uint8(255)).save(tmp_path / "white.jpg")
    Image.fromarray(MASK[..., None] * np.uint8([200, 30, 0])).save(tmp_path / "red.png")
    for cell in ["bits.png", "white.png", "white.jpg", "red.png"]:
        assert np.array_equal(fw.read_mask(config(data_folder="elsewhere", mask_folder=tmp_path), cell, ()), MASK), cell

    palette.convert("RGB").save(tmp_path / "colours.png")
    with pytest.raises(fw.UsageError, match="several colours"):
        fw.read_mask(cfg, "colours.png", ())


@pytest.mark.parametrize(
    ("predicted", "cell", "columns", "told"),
    [
        (np.zeros((7, 5)), MASK, None, r"\(7, 5\).*\(5, 7\)"),
        (np.zeros((8, 8)), "1 2", {"height": 5, "width": 7}, r"\(8, 8\).*\(5, 7\)"),
        (np.full((2, 5, 7), 0.5), LABELS, None, "class 2"),
        (MASK * 8.0 - 4, MASK, None, "sigmoid"),
        (MASK, "gone.png", None, "gone.png: No such file"),
        (MASK, 3, None, "no mask"),
    ],
)
def test_what_cannot_be_scored_is_told_with_its_id(predicted, cell, columns, told):
    with pytest.raises(fw.UsageError, match=f"mask of a7.*{told}"):
        score(predicted, cell, columns)


def test_a_nan_is_no_empty_mask():
    assert np.isnan(score(np.full((5, 7), np.nan, np.float16), ""))
    assert np.isnan(fw.dice(np.full((5, 7), np.nan), MASK))
