"""Classes as the table spells them, from the dataset to the submission, and which of two is the positive one."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import foldwise as fw
from foldwise.predictions.splits import read_config_table
from foldwise.predictions.submission import make_submission
from foldwise.predictions.table import Predictions
from harness import ROOT

DATASET = """
    import torch
    from ds_parts.targets import class_indices, find_classes

    class CustomDataset(torch.utils.data.Dataset):
        def __init__(self, df, cfg, aug=None, mode="train"):
            classes = find_classes(cfg)
            self.df, cfg.classes = df, classes["y"]
            self.y = class_indices(df, classes)[:, 0]
        def __len__(self): return len(self.df)
        def __getitem__(self, row): return {"x": torch.tensor([self.df.x[row]]).float(), "y": self.y[row]}
"""
MODEL = """
    import torch

    class Net(torch.nn.Linear):
        def __init__(self, cfg): super().__init__(1, len(cfg.classes))
        def forward(self, batch):
            logits = super().forward(batch["x"])
            return {"loss": torch.nn.functional.cross_entropy(logits, batch["y"]), "preds": logits.softmax(1)}
"""


def competition(project, names, **keys):
    """x tells the class, and the key has two columns. Returns the test rows' true labels."""
    place = np.arange(72) % len(names)
    x = 2.0 * place - place.max() + np.random.default_rng(0).normal(0, 0.1, 72)
    rows = pd.DataFrame({"u": np.arange(72) // 2, "s": ["07", "7"] * 36, "x": x, "y": np.array(names)[place]})
    rows[:60].assign(fold=np.arange(60) // 30).to_csv(project / "train.csv", index=False)
    rows[60:].drop(columns="y").to_csv(project / "test.csv", index=False)
    rows[60:].drop(columns="x").assign(y=keys.pop("cell", names[0])).to_csv(project / "sample.csv", index=False)
    shutil.copytree(ROOT / "data/ds_parts", project / "data/ds_parts", dirs_exist_ok=True)
    project.write("data/ds_x.py", DATASET)
    project.write("models/mdl_x.py", MODEL)
    keys = {"metric": "accuracy", "classes": None, "post_process_pipeline": "pp_stock"} | keys
    keys |= {"dataset": "ds_x", "model": "mdl_x", "id_col": ["u", "s"], "target_cols": ["y"], "seed": 0, "fold": 0}
    keys |= {"train_df": "train.csv", "test_df": "test.csv", "sample_submission": "sample.csv", "trackers": []}
    keys |= {"epochs": 30, "eval_epochs": 0, "lr": 0.5, "batch_size": 30}
    project.write("configs/cfg_x.py", f"import foldwise\ncfg = foldwise.Config(**{keys!r})")
    return rows.y[60:].tolist()


def submitted(file):
    return pd.read_csv(file, dtype=str, keep_default_na=False).y.tolist()


@pytest.mark.parametrize(
    "names",
    [
        ["01", "02", "10"],
        pytest.param(["4.1", "4.10", "4.2"], marks=pytest.mark.slow),
        pytest.param(["FALSE", "TRUE"], marks=pytest.mark.slow),
        pytest.param(["low", "middle ", "high"], marks=pytest.mark.slow),
    ],
)
def test_classes_keep_their_spelling_through_cv(project, names):
    truth = competition(project, names)
    project.foldwise("cv", "-C", "cfg_x")
    out = project / "output/cfg_x"
    assert submitted(out / "submission.csv") == submitted(out / "fold0/submission_seed0.csv") == truth
    assert set(pd.read_csv(out / "oof.csv")) == {"u", "s", "fold", *(f"y_{name}" for name in names)}
    assert json.loads((out / "cv.json").read_text())["score"] == 1


@pytest.mark.slow
def test_hard_labels_are_voted_on_and_spelled_without_the_training_table(project):
    truth = competition(project, ["03", "05", "07"], post_process_pipeline="pp_labels")
    project.write(
        "postprocess/pp_labels.py",
        """
        def post_process_pipeline(cfg, val_data, df):
            labels = 3 + 2 * val_data["preds"].argmax(1).numpy()
            if cfg.curr_stage == "test" and cfg.fold == 1:
                labels = labels * 0 + 7
            return df[cfg.id_col].assign(y=labels)
        """,
    )
    project.foldwise("cv", "-C", "cfg_x")
    assert submitted(project / "output/cfg_x/submission.csv") == truth  # a tie of 3 and 7 is not 5
    (project / "train.csv").unlink()
    project.foldwise(
        "predict", "output/cfg_x", "--test_df", "test.csv", "--sample_submission", "sample.csv", "-o", "again.csv"
    )
    assert submitted(project / "again.csv") == truth


def test_two_words_need_a_positive_class_before_one_probability_is_submitted(project):
    truth = competition(project, ["ok", "defect"], metric="roc_auc", cell="0.5")
    assert "Set positive_class to 'defect' or 'ok'" in project.train("-C", "cfg_x", status=2).stderr
    assert not list((project / "output").glob("*/*/checkpoint*"))
    project.train("-C", "cfg_x", "--positive_class", "defect")
    chances = pd.read_csv(project / "output/cfg_x/fold0/submission_seed0.csv").y
    assert roc_auc_score(np.equal(truth, "defect"), chances) == 1


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def config(labels, **keys):
        pd.DataFrame({"id": range(len(labels)), "y": labels}).to_csv("train.csv", index=False)
        return fw.Config(train_df="train.csv", id_col="id", target_cols=["y"], rank=0, **keys)

    return config


VERSIONS = ["4.1", "4.10", "4.2"] * 4


@pytest.mark.parametrize(
    ("labels", "keys", "expected"),
    [
        (["01", "02"], {"metric": "accuracy"}, [1, 2]),
        (["FALSE", "TRUE"], {"metric": "accuracy"}, [False, True]),
        (["1", "1.0", "2"], {"metric": "accuracy"}, [1, 2]),
        (["1", "01"], {"metric": "accuracy"}, ["1", "01"]),
        (["1", "1.0", "x"], {"metric": "accuracy"}, ["1", "x"]),
        (["4", "4.0", "4.1", "4.10"], {"metric": "map@3"}, ["4", "4.1", "4.10"]),
        (VERSIONS, {}, ["4.1", "4.10", "4.2"]),
        (VERSIONS[:3], {"metric": "log_loss"}, ["4.1", "4.10", "4.2"]),
        (["4.10", "4.2"], {"classes": ["4.1", "4.10", "4.2"]}, ["4.10", "4.2"]),
        (VERSIONS, {"classes": [4.1, 4.2]}, [4.1, 4.2]),
        (VERSIONS, {"metric": "rmse"}, [4.1, 4.2]),
        (VERSIONS, {"metric": "qwk"}, [4.1, 4.2]),
        (VERSIONS, {"task": "regression"}, [4.1, 4.2]),
        (["0.5", "0.50", "1"] * 4, {"metric": "log_loss"}, [0.5, 1]),
        ([*(f"{n}.5" for n in range(30)), "1.50"] * 4, {}, [n + 0.5 for n in range(30)]),
    ],
)
def test_labels_keep_pandas_types_unless_a_class_would_be_lost(config, labels, keys, expected):
    assert read_config_table(config(labels, **keys), "train.csv").y.unique().tolist() == expected


def test_classes_with_a_decimal_comma_stay_apart(config, tmp_path):
    cfg = config([], metric="accuracy")
    (tmp_path / "train.csv").write_text("id;y\n1;4,1\n2;4,10\n3;4\n4;4,0\n")
    assert read_config_table(cfg, "train.csv").y.tolist() == ["4.1", "4.10", "4", "4"]


def test_every_table_is_typed_as_the_training_table_also_for_plugins(config, tmp_path):
    config(VERSIONS)
    (tmp_path / "val.csv").write_text("id,y\n20,4.10\n21,\n")
    keys = {"train_df": "train.csv", "val_df": "val.csv", "target_cols": "y", "metric": "accuracy"}
    cfg = fw.load_config(["-C", "cfg_image"], ROOT, keys)
    for table in (fw.read_tables(cfg).val, fw.read_table("val.csv", label_cols=["y"])):
        assert table.y.dropna().tolist() == ["4.10"]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["10", "02", "01"], ["01", "02", "10"]),
        (["10", "2", None], [2, 10]),
        (["10.1", "4.10", "4.1"], ["4.1", "4.10", "10.1"]),
        (["4.0", "4.5"], ["4.0", "4.5"]),
        (["Yes", "no"], ["no", "Yes"]),
    ],
)
def test_the_classes_that_are_found_are_sorted_and_index_their_labels(config, labels, classes):
    cfg = config(labels, metric="accuracy")
    assert fw.target_classes(cfg) == {"y": classes}
    expected = [-1 if label is None else list(map(str, classes)).index(label) for label in labels]
    assert fw.class_indices(read_config_table(cfg, "train.csv").y, classes).tolist() == expected


@pytest.mark.parametrize(
    ("labels", "sample", "columns", "expected"),
    [
        (["01", "10"], "01", {"y_1": [0.9, 0.1], "y_10": [0.1, 0.9]}, ["01", "10"]),
        (["01", "10"], "01", {"y": [0.4, 12.0]}, ["01", "10"]),
        (["FALSE", "TRUE"], "FALSE", {"y": [0.9, 0.1]}, ["TRUE", "FALSE"]),
        (["0", "1"], "0", {"y": [True, False]}, ["1", "0"]),
        (["1.0", "2.0"], "1", {"y": [0, 2]}, ["1", "2"]),
    ],
)
def test_a_plugins_typed_labels_are_submitted_as_spelled(config, tmp_path, labels, sample, columns, expected):
    cfg = config(labels, metric="accuracy")
    cfg.label_range = fw.read_tables(cfg).label_range(cfg)
    (tmp_path / "sample.csv").write_text(f"id,y\n0,{sample}\n1,{sample}\n")
    made = make_submission(cfg, pd.DataFrame({"id": [0, 1]} | columns), "sample.csv")
    assert made.y.astype(str).tolist() == expected


@pytest.mark.parametrize("typo", ["EARTH", " Earth "])
def test_labels_that_differ_in_case_or_spaces_stop_the_run_unless_both_are_listed(config, typo):
    labels = ["Mars", "Earth"] * 6 + [typo]
    words = rf"'Earth' \(train.csv, line 3\) and '{typo}' \(train.csv, line 14\)"
    for keys in ({}, {"metric": "accuracy"}, {"classes": ["Mars", "Earth"]}):
        with pytest.raises(fw.UsageError, match=words):
            fw.read_tables(config(labels, **keys))
    assert fw.read_tables(config(labels, classes=["Mars", "Earth", typo])).train.y.nunique() == 3


def test_free_text_may_differ_in_case(config):
    assert len(fw.read_tables(config(["The sun", "the sun", "a moon", "Mars"])).train) == 4


def test_classes_that_differ_in_spaces_are_stored_apart(config, tmp_path):
    cfg = config(["a", "a "], classes=["a", "a "])
    frame = fw.to_predictions(
        cfg, pd.DataFrame({"id": ["07", "NA"]}), np.array([[0.1, 0.9], [1 / 3, 2 / 3]]), cfg.classes
    )
    Predictions.from_frame(frame, cfg).save(tmp_path / "oof.csv")
    loaded = Predictions.load(tmp_path / "oof.csv", cfg)
    assert loaded.classes == {"y": ["a", "a "]} and loaded.frame.to_dict() == frame.to_dict()


def test_a_column_beside_the_classes_is_no_class(config, tmp_path):
    cfg = config([0, 1], metric="accuracy")
    frame = pd.DataFrame({"id": [0, 1], "y_0": [0.6, 0.4], "y_1": [0.4, 0.6], "y_entropy": 0.67})
    recorded = Predictions.from_frame(frame, cfg, true_labels=fw.read_tables(cfg).true_labels).to_frame()
    (tmp_path / "sample.csv").write_text("id,y\n0,0\n1,0\n")
    assert make_submission(cfg, recorded, "sample.csv").y.tolist() == ["0", "1"]


@pytest.mark.parametrize(("labels", "named"), [(["ok", "defect"], "Defect"), (["a", "b", "c"], "a")])
def test_a_positive_class_must_be_one_of_two(config, labels, named):
    with pytest.raises(fw.UsageError, match="must be one of a target's two classes"):
        fw.read_tables(config(labels, positive_class=named))


def test_a_positive_class_is_not_ignored_for_a_lone_number(config):
    cfg = config([0, 1], positive_class="0")
    with pytest.raises(fw.UsageError, match="stands for 1"):
        Predictions.from_frame(pd.DataFrame({"y": [0.2]}), cfg, true_labels=fw.read_tables(cfg).true_labels)


def test_qwk_on_words_needs_their_order(config):
    order = ["none", "mild", "moderate", "severe"]
    truth, guess = np.random.default_rng(0).integers(4, size=(2, 40))
    cfg = config(np.array(order)[truth], metric="qwk")
    with pytest.raises(fw.UsageError, match="qwk needs the order"):
        fw.target_classes(cfg)
    cfg.classes = order
    rows = fw.read_tables(cfg).train
    predictions = fw.to_predictions(cfg, rows, np.eye(4)[guess], fw.target_classes(cfg)["y"])
    expected = cohen_kappa_score(truth, guess, weights="quadratic")
    assert fw.stock_metric(cfg, predictions, rows)["score"] == pytest.approx(expected)
