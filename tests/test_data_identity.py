"""The data that a config names counts by a sample of its files, wherever they lie."""

import shutil
from pathlib import Path

import pytest

from foldwise.config.loading import load_config
from foldwise.store.identity import fingerprint_of
from foldwise.store.identity.changes import changes_to_weights, prediction_values
from foldwise.store.identity.values import differences
from staged import folder as folder


def fill(place, names, content="clean"):
    for name in names:
        file = Path(place, str(name))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{content} {name}")


def images(count, start=0):
    return [f"{number}.png" for number in range(start, start + count)]


@pytest.fixture
def effect(folder):
    """Takes the identity with these keys. What it returns tells what a command would do, with these keys changed."""
    Path("train.csv").write_text("id,y,fold\n" + "".join(f"{number},1,0\n" for number in range(20)))
    Path("test.csv").write_text("id\n" + "".join(f"{number}\n" for number in range(20, 30)))
    folder.append("configs/cfg_toy.py", "cfg.sample_data = cfg.data = cfg.data_folder = cfg.test_data_folder = None")
    folder.append("configs/cfg_toy.py", "cfg.cache_dir = cfg.sep = None")

    def identity(keys):
        tables = {"train_df": "train.csv", "test_df": "test.csv"}
        return fingerprint_of(load_config(["-C", "cfg_toy"], overrides=tables | keys))

    def since(**keys):
        before = identity(keys)

        def now(**changed):
            after = identity(keys | changed)
            if changes_to_weights(before, after, with_score=False):
                return "train"
            return "predict" if differences(prediction_values(before), prediction_values(after)) else None

        return now

    return since


@pytest.mark.parametrize("count", [5, 1500])
def test_content_counts_and_the_place_does_not(effect, count):
    fill("a/clean/train", images(count))
    fill("a/noise/train", images(count), "noise")
    fill("a/others/train", images(count, start=5000))
    fill("a/whole/train", images(2 * count))
    fill("a/jpeg/train", [f"{number}.jpg" for number in range(count)])
    shutil.copytree("a/clean/train", "fast/copy")
    now = effect(data=str(Path("a/clean/train").absolute()))
    assert now(data="fast/copy") is None
    for name in ("noise", "others", "whole", "jpeg", "typo"):
        assert now(data=f"a/{name}/train") == "train", name
    fill("a/clean/train", images(count), "CLEAN")
    assert now() == "train"


def test_files_may_come_and_go(effect):
    fill("images", [*images(1000), *(f"{number}.npy" for number in range(3000)), "cache/0.pt"])
    now = effect(data="images")
    fill("images", [*images(2000, start=1000), "notes.txt"])
    fill("images", ["cache/0.pt"], "made again")
    for file in Path("images").glob("*.npy"):
        file.unlink()
    assert now() is None
    shutil.rmtree("images")
    assert now() is None


def test_one_cell_of_the_one_table_among_many_images_counts(effect):
    fill("images", images(1000))
    table = bytearray(b"0" * 3_000_000)
    Path("images/boxes.csv").write_bytes(table)
    in_folder, alone = effect(data="images"), effect(data={"boxes": ["images/boxes.csv"]})
    table[1_234_567:1_234_568] = b"1"
    Path("images/boxes.csv").write_bytes(table)
    assert (in_folder(), alone()) == ("train", "train")


@pytest.mark.parametrize(
    ("keys", "test_files"),
    [
        ({"data_folder": "input", "test_data_folder": "other"}, ["other/0.png"]),
        ({"data_folder": "input"}, ["input/test_images/0.png"]),
        ({"data_folder": "input"}, ["input/25.png"]),  # which only the test table names
        ({}, ["input/25.png"]),  # with no folder named, the tables' own
    ],
)
def test_changed_test_data_only_predicts_again(effect, keys, test_files):
    fill(".", [*test_files, *(f"input/{name}" for name in images(20))])
    now = effect(**keys)
    fill(".", test_files, "other")
    assert now() == "predict"
    fill("input", images(20), "other")
    assert now() == "train"


@pytest.mark.parametrize(
    ("key", "value", "file"),
    [
        ("test_pseudo_labels", "labels.csv", "labels.csv"),
        ("hold_out_dir", "input", "input/a.png"),
        ("data", "input", "input/3.test.png"),
        ("data", "input", "input/test/25.png"),  # whose pseudo-labels are in the training table
    ],
)
def test_training_data_counts_whatever_it_is_called(effect, folder, key, value, file):
    folder.append("configs/cfg_toy.py", f"cfg.{key} = None")
    Path("train.csv").write_text("id,y,is_pseudo\n3,1,0\n25,1,1\n")
    fill(".", [file])
    now = effect(**{key: value})
    fill(".", [file], "other")
    assert now() == "train"


@pytest.mark.parametrize("holder", ["lambda name: ROOT + name", "functools.partial(print, ROOT)", "Reader(ROOT)"])
def test_a_path_inside_an_object_counts_by_its_data(effect, folder, holder, monkeypatch):
    for name in ("clean", "noise"):
        fill(f"{name}/train", images(3), name)
    shutil.copytree("clean/train", "copy")
    reader = "class Reader:\n    def __init__(self, root):\n        self.root = root"
    folder.append(
        "configs/cfg_toy.py", f"import functools, os\nROOT = os.environ['ROOT']\n{reader}\ncfg.data = {holder}"
    )
    monkeypatch.setenv("ROOT", str(folder / "clean/train"))
    now = effect()
    for place, expected in [("copy", None), ("noise/train", "train")]:
        monkeypatch.setenv("ROOT", str(folder / place))
        assert now() == expected


def test_a_folder_for_the_test_data_may_be_named_later(effect):
    fill("other", images(3))
    assert effect()(test_data_folder="other") == "predict"
    assert effect(test_data_folder="other")(test_data_folder=None) == "predict"


@pytest.mark.parametrize("data", ["shards", "shards/train-*.tar", "shards/train-{00..20}.tar"])
def test_a_streams_list_of_shards_counts(effect, data):
    fill("shards", [f"train-{number:02d}.tar" for number in range(20)])
    now = effect(data=data, train_df=None)
    fill("shards", ["notes.txt"])
    assert now() is None
    fill("shards", ["train-20.tar"])
    assert now() == "train"


def test_data_counts_also_where_the_output_is_the_working_folder(effect):
    fill("images", images(3))
    now = effect(data="images", output_dir=".")
    fill("images", images(3), "other")
    assert now() == "train"


def test_a_long_list_of_files_counts(effect):
    fill("images", images(300))
    shutil.copytree("images", "copy")
    now = effect(data=[f"images/{name}" for name in images(299)])
    assert now(data=[f"copy/{name}" for name in images(299)]) is None
    assert now(data=[f"images/{name}" for name in [*images(298), "299.png"]]) == "train"
    fill("images", images(300), "other")
    assert now() == "train"


def test_outputs_caches_code_and_separators_are_no_data(effect, folder):
    written = ["output/cfg_toy/fold0/a.pth", "output/report.html", "cached/x.pt", "runs/x/oof.csv", "runs/x/cv.json"]
    fill(".", [*written, "input/0.png", "notes.txt"])
    fill("cache", images(3))
    now = effect(data_folder="input", data="output/cfg_toy", cache_dir="cached", sep=".")
    everything = effect(data_folder=".", data="**/*.pth")
    fill(".", written, "again")
    assert now() is None
    fill(".", ["cached/x.pt", "notes.txt"], "again")
    fill("cache", images(3), "again")
    folder.append("metrics.py", "# a comment")
    assert everything() is None
    fill(".", ["input/0.png"], "again")
    assert everything() == "train"
