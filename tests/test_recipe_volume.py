"""The volume recipe. What it shares with the segment recipe is tested there."""

from importlib import import_module

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch

import foldwise as fw
from recipe_parts import configure, dataset_of

LABELS = np.random.default_rng(0).integers(0, 3, (6, 8, 10), np.uint8)
TURNED = np.array([[0, 0, -2, 0], [1, 0, 0, 0], [0, -3, 0, 0], [0, 0, 0, 1.0]])  # voxels of 1 x 3 x 2 mm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("volume")


@pytest.fixture
def config(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda **overrides: configure("cfg_volume", folder, **overrides)


def item_of(cfg, path, mask_path):
    return dataset_of(cfg, pd.DataFrame({"path": [str(path)], "mask_path": [str(mask_path)]}), "val")[0]


@pytest.mark.slow  # importing MONAI takes each rank longer than training does
def test_the_sample_is_learnt_on_two_ranks_and_submitted_as_the_files_lie(project):
    flags = ["--fold", 0, "--seed", 0, "--trackers", "None", "--batch_size", 1, "--eval_epochs", 0, "--tta"]
    project.train("-C", "cfg_volume", *flags, ranks=2)
    run = project.run("cfg_volume")
    assert run.result["score"] > 0.85
    for row in pd.read_csv(run.file("submission", ".csv"), dtype=str).itertuples():
        labels = nibabel.load(project / f"input/sample_volume/{row.id}_mask.nii.gz").get_fdata()
        assert fw.dice(fw.rle_decode(row.bright, labels.shape), labels == 1) > 0.7
        assert fw.dice(fw.rle_decode(row.dark, labels.shape), labels == 2) > 0.7


@pytest.mark.slow
def test_sliding_windows_equal_monais(config):
    from monai.inferers import sliding_window_inference

    config()
    volume = torch.rand(2, 20, 5, 16)  # both place their windows alike where whole steps fit
    network = torch.nn.Conv3d(2, 3, 3, padding=1).requires_grad_(False)
    windows = import_module("mdl_parts.sliding_windows")
    weight = windows.tile_weight([8, 8, 8])[None, None]
    expected = sliding_window_inference(volume[None], (8, 8, 8), 3, network, 0.5, roi_weight_map=weight)[0]
    assert torch.allclose(windows.sliding_windows(network, volume, [8, 8, 8], 0.5, 5), expected, atol=1e-5)


def test_a_volume_is_turned_as_nibabel_turns_it_and_its_masks_are_turned_back(config, tmp_path):
    file = nibabel.Nifti1Image(LABELS, TURNED)
    nibabel.save(file, tmp_path / "a.nii")
    item = item_of(config(window=(0, 2)), tmp_path / "a.nii", tmp_path / "a.nii")
    canonical = nibabel.as_closest_canonical(file).get_fdata()
    assert np.array_equal(item["input"][0] * 2, canonical)
    assert np.array_equal(item["target"].float().argmax(0), canonical)
    back = import_module("mdl_volume").as_in_the_file(item["target"], item["axes"], item["flips"])
    assert np.array_equal(back.float().argmax(0), LABELS)

    resampled = item_of(config(spacing=1), tmp_path / "a.nii", tmp_path / "a.nii")
    assert resampled["input"].shape[1:] == resampled["target"].shape[1:] == (20, 6, 24)
    assert resampled["shape"].tolist() == [10, 6, 8]


def test_each_channel_of_a_npy_volume_is_standardised_by_itself(config, tmp_path):
    np.save(tmp_path / "a.npy", np.stack([LABELS, LABELS * 5000.0 + 7, LABELS * 0], axis=-1))
    np.save(tmp_path / "mask.npy", LABELS)
    image = item_of(config(in_chans=3), tmp_path / "a.npy", tmp_path / "mask.npy")["input"]
    expected = (LABELS - LABELS.mean()) / LABELS.std()
    assert np.allclose(image, [expected, expected, expected * 0], atol=1e-5)


def test_tiles_favour_the_foreground_and_its_small_classes(config):
    config()
    masks = torch.zeros(1, 40, 40, 40, dtype=torch.uint8)
    masks[0, :8, :8, :8] = 1
    masks[0, 30, 30, 30] = 2
    random_tile = import_module("ds_parts.mask_tiles").random_tile
    np.random.seed(0)
    for share, least, most in [(0, 0, 0.05), (0.5, 0.15, 0.35), (1, 0.4, 0.6)]:
        highest = np.array([random_tile(masks, masks, [8, 8, 8], share)[1].max() for _ in range(200)])
        assert least <= (highest == 2).mean() <= most
    assert highest.all()


@pytest.mark.parametrize(
    ("keys", "image", "mask", "told"),
    [
        ({}, "cut.nii.gz", "a.npy", r"Cannot read the volume .*cut\.nii\.gz"),
        ({}, "a.npy", "turned.npy", r"\(10, 8, 6\), and the image \(6, 8, 10\)"),
        ({"num_classes": None}, "a.npy", "a.npy", "Set num_classes"),
        ({"in_chans": 2}, "a.npy", "a.npy", "in_chans"),
        ({"spacing": 1}, "a.npy", "a.npy", "does not tell"),
    ],
)
def test_mistakes_are_named(config, tmp_path, keys, image, mask, told):
    np.save(tmp_path / "a.npy", LABELS)
    np.save(tmp_path / "turned.npy", LABELS.T)
    nibabel.save(nibabel.Nifti1Image(LABELS, TURNED), tmp_path / "a.nii.gz")
    (tmp_path / "cut.nii.gz").write_bytes((tmp_path / "a.nii.gz").read_bytes()[:-40])
    with pytest.raises(fw.UsageError, match=told):
        item_of(config(**keys), tmp_path / image, tmp_path / mask)


def test_a_mask_whose_axes_run_otherwise_is_refused(config, tmp_path):
    file = nibabel.Nifti1Image(LABELS, TURNED)
    nibabel.save(file, tmp_path / "a.nii")
    nibabel.save(file.slicer[::-1], tmp_path / "mirrored.nii")
    nibabel.save(nibabel.Nifti1Image(LABELS, np.eye(4)), tmp_path / "plain.nii")
    cfg = config()
    expected = item_of(cfg, tmp_path / "a.nii", tmp_path / "a.nii")["target"]
    assert item_of(cfg, tmp_path / "a.nii", tmp_path / "plain.nii")["target"].equal(expected)
    with pytest.raises(fw.UsageError, match="run PIL, and its volume's AIL"):
        item_of(cfg, tmp_path / "a.nii", tmp_path / "mirrored.nii")
