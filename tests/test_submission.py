"""The layouts of sample submissions, free rows, and what is told of a sample before training."""

import numpy as np
import pandas as pd
import pytest

from foldwise import Config, UsageError
from foldwise.predictions import submission
from foldwise.predictions.arrays import as_cells
from foldwise.predictions.splits import read_tables
from foldwise.predictions.table import Predictions

IDS = {"id": ["b", "a"]}


@pytest.fixture
def submit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def submit(sample, columns, to_submission=None, **options):
        monkeypatch.setattr(submission, "own_to_submission", lambda cfg: to_submission)
        if sample:
            (tmp_path / "sample.csv").write_text(sample.replace("|", "\n"))
        cfg = Config(**{"id_col": "id", "target_cols": ["y"], "project_dir": tmp_path} | options)
        made = submission.make_submission(cfg, pd.DataFrame(columns), sample and "sample.csv")
        return made.to_csv(index=False, lineterminator="|")

    return submit


@pytest.mark.parametrize(
    ("sample", "columns", "options", "expected"),
    [
        (
            "u,s,y|1,7,0|1,08,0|2,7,0",
            {"u": [2, 1, 1], "s": ["7", "08", "7"], "y": [0.1, 0.2, 0.3]},
            {"id_col": ["u", "s"]},
            "u,s,y|1,7,0.3|1,08,0.2|2,7,0.1|",
        ),
        ("u,s,p|1,7,0|1,8,0", {"u": [1.0, 1.0], "s": [8, 7], "p": [0.1, 0.2]}, {}, "u,s,p|1,7,0.2|1,8,0.1|"),
        ("id,k,p|a,x,|a,z,", {"id": ["a", "a"], "k": ["z", "x"], "p": ["1 2", ""]}, {}, "id,k,p|a,x,|a,z,1 2|"),
        (",y|0,0|1,0", {"id": [1, 0], "y": [0.1, 0.2]}, {}, ",y|0,0.2|1,0.1|"),
        (",y|a,0.3|b,0.4", IDS | {"y": [0.1, 0.2]}, {}, ",y|a,0.2|b,0.1|"),
        ("Unnamed: 0,y|0,0|1,0", {"id": [1, 0], "y": [0.1, 0.2]}, {}, "Unnamed: 0,y|0,0.2|1,0.1|"),
        (",id,y|0,a,0|1,b,0", IDS | {"y": [0.1, 0.2]}, {}, "id,y|a,0.2|b,0.1|"),
        (",row,p|0,a,0|1,b,0", {"row": ["b", "a"], "p": [0.1, 0.2]}, {}, "row,p|a,0.2|b,0.1|"),
        ("id,0.1,0.50|a,0,0|b,0,0", IDS | {0.1: [1, 2], 0.5: [3, 4]}, {}, "id,0.1,0.50|a,2,4|b,1,3|"),
        (",0.1,0.9|a,0,0|b,0,0", IDS | {"0.1": [1, 2], "0.9": [3, 4]}, {}, ",0.1,0.9|a,2,4|b,1,3|"),
        ("id,01,02|a,0,0|b,0,0", IDS | {"y_1": [1.0, 0.0], "y_2": [0.0, 1.0]}, {}, "id,01,02|a,0.0,1.0|b,1.0,0.0|"),
        ("id,x,z |a,0,0|b,0,0", IDS | {"y_x": [1.0, 0.0], "y_z ": [0.0, 1.0]}, {}, "id,x,z |a,0.0,1.0|b,1.0,0.0|"),
        ("id,y|a,0|b,0", IDS | {"y": [-115.0, 2.5]}, {"metric": "rmsle"}, "id,y|a,2.5|b,0.0|"),
    ],
)
def test_a_samples_layout_is_kept(submit, sample, columns, options, expected):
    assert submit(sample, columns, **options) == expected


@pytest.mark.parametrize(
    ("positive", "expected"), [(None, "a,0.75|b,0.125|"), ("defect", "a,0.75|b,0.125|"), ("ok", "a,0.25|b,0.875|")]
)
def test_the_submitted_probability_is_the_positive_classs_and_else_the_seconds(submit, positive, expected):
    columns = IDS | {"y_ok": [0.875, 0.25], "y_defect": [0.125, 0.75]}
    assert submit("id,y|a,0|b,0", columns, metric="roc_auc", positive_class=positive) == f"id,y|{expected}"


def free(submit, rows, sample="row,id,label|0,other,PER|1,other,LOC"):
    pd.DataFrame({"id": [7, 8, 9]}).to_csv("test.csv", index=False)
    columns = {"id": [7, 8, 9], "y": [0.0] * 3}
    return submit(sample, columns, lambda cfg, _: pd.DataFrame(rows), submission_rows="free", test_df="test.csv")


def test_free_rows_take_only_the_header_from_the_sample(submit):
    rows = {"label": ["LOC", "PER", "PER"], "id": [9.0, 9.0, 7.0], "row": range(3)}
    assert free(submit, rows) == "row,id,label|0,9,LOC|1,9,PER|2,7,PER|"
    assert free(submit, rows, sample="id,label|") == "id,label|9,LOC|9,PER|7,PER|"
    assert free(submit, []) == "row,id,label|"


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ({"row": [0], "id": [70], "label": ["PER"]}, "ids that the test table lacks: 70"),
        ({"row": [0], "id": [7], "tag": ["PER"]}, "has the columns label, which"),
        ({"row": [7], "label": ["PER"]}, "header must be the sample's"),
    ],
)
def test_free_rows_need_the_samples_header_and_the_test_tables_ids(submit, rows, words):
    with pytest.raises(UsageError, match=words):
        free(submit, rows)


@pytest.mark.parametrize("sample", ["id,y|a,0|b,0", "id,pixels|a,|b,", None])
@pytest.mark.parametrize("to_submission", [None, lambda cfg, rows: rows.assign(pixels=rows.y)])
def test_arrays_are_never_written_as_they_print(submit, sample, to_submission):
    with pytest.raises(UsageError, match=r"cannot hold the arrays.*to_submission"):
        submit(sample, IDS | {"y": as_cells(np.zeros((2, 4, 4)))}, to_submission)


def test_masks_under_dice_are_submitted_as_run_length_text_down_the_columns(submit):
    masks = IDS | {"y": as_cells(np.array([[[0.9, 0.4, 0], [0, 0.9, 0]], np.zeros((2, 3))], np.float16))}
    assert submit("id,rle|a,1 1|b,", masks, metric="dice") == "id,rle|a,|b,1 1 4 1|"
    assert submit("id,y|a,-1|b,-1", masks, metric="iou", threshold=0.3) == "id,y|a,-1|b,1 1 3 2|"
    with pytest.raises(UsageError, match="to_submission"):
        submit("id,y|a,a.png|b,b.png", masks, metric="dice")


def test_to_submission_may_change_its_arrays(submit):
    def to_submission(cfg, rows):
        for array in rows.y:
            array += 1
        return rows.assign(y=rows.y.map(np.sum))

    arrays = np.zeros((2, 2, 2))
    assert submit("id,y|a,0|b,0", IDS | {"y": as_cells(arrays)}, to_submission) == "id,y|a,4.0|b,4.0|"
    assert not arrays.any()


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ("t0,0|t1,0", "Add a header"),
        ("t0_a,cat|t1_a,cat", "Add a header"),
        ("id,y|t0,0|t0,1", "holds these ids twice: t0"),
        ("id,y|t0,0|t77,0", "has ids that test_df lacks: t77"),
        ("id,target|t0,0", "target, which are no targets"),
        ("key,y|t0,0", "and no id"),
    ],
)
def test_a_sample_that_cannot_be_filled_is_refused_before_training(project, sample, words):
    project.write("sample.csv", sample.replace("|", "\n"))
    assert words in project.train("-C", "cfg_toy", "--sample_submission", "sample.csv", status=2).stderr
    assert not list((project / "output").glob("*/*/checkpoint*"))


def test_a_dry_run_keeps_all_rows_of_a_key_of_two_columns(tmp_path):
    pd.DataFrame({"u": [1, 1, 1, 2], "s": [7, 7, 8, 7]}).to_csv(tmp_path / "train.csv", index=False)
    tables = read_tables(Config(train_df=str(tmp_path / "train.csv"), id_col=["u", "s"], row_limit=2, rank=0))
    assert tables.train.to_numpy().tolist() == [[1, 7], [1, 7], [2, 7]]


def test_the_submission_of_an_average_leaves_its_arrays_on_disk(tmp_path, monkeypatch):
    cfg = Config(id_col="id", target_cols="y")
    Predictions.from_frame(pd.DataFrame({"id": [1], "y": [np.ones((4, 4))]}), cfg).save(tmp_path / "test.csv")

    def to_submission(cfg, predictions):
        return predictions.assign(y=[mask.flags.owndata for mask in predictions["y"]])

    monkeypatch.setattr(submission, "own_to_submission", lambda cfg: to_submission)
    monkeypatch.setattr(submission, "submission_writer", lambda cfg: None)
    made = submission.submission_of_average(cfg, Predictions.load(tmp_path / "test.csv", cfg))
    assert made["y"].tolist() == [False]
