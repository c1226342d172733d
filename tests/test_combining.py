"""What a postprocess returns, through cv, predict and a bundle: arrays, hard labels, and text that is neither."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest

CV = ["cv", "-C", "cfg_toy", "--epochs", 1]


def postprocess(project, columns, to_submission=""):
    project.write(
        "postprocess/pp_stock.py",
        f"""
        import numpy as np
        import pandas as pd
        import foldwise as fw

        def post_process_pipeline(cfg, val_data, val_df):
            preds = val_data["preds"].numpy()
            return pd.DataFrame({{"id": val_df["id"], {columns}}})
        {to_submission}
        """,
    )


def runs_table(project, stem, folds=3):
    return [project.run(fold=f"fold{fold}").table(stem) for fold in range(folds)]


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def sample_paths(project):
    saved = json.loads(project.run().file("config", ".json").read_text())
    return ["--test_df", saved["test_df"], "--sample_submission", saved["sample_submission"]]


def test_arrays_of_several_sizes_go_from_cv_to_a_bundle(project):
    postprocess(
        project,
        """"y": fw.array_column(cfg, (np.full(1 + row % 3, value, "f2") for row, value in enumerate(preds)))""",
        """
        def to_submission(cfg, predictions):
            return predictions.assign(y=[f"{y.dtype} {y.size} {y[0]:.2f}" for y in predictions["y"]])
        """,
    )
    project.write(
        "metrics/own.py",
        "def calc_metric(cfg, pp, df, pre): return float(abs(pp['y'].map(max).to_numpy() - df['y']).mean())",
    )
    project.foldwise(*CV, "--metric", "own")

    outputs = [project.run(fold=f"fold{fold}").load("test_data")["preds"].half().double() for fold in range(3)]
    mean = (sum(outputs) / 3).half().tolist()
    submission = read(project / "output/cfg_toy/submission.csv")
    assert submission["y"].tolist()[::-1] == [f"float16 {1 + row % 3} {mean[row]:.2f}" for row in range(9)]
    summary = json.loads((project / "output/cfg_toy/cv.json").read_text())
    assert summary["pooled"]
    assert summary["score"] == pytest.approx(np.mean([project.run(fold=f"fold{k}").result["score"] for k in range(3)]))

    project.foldwise("bundle", "output/cfg_toy", "-o", "bundle", "--no-trial")
    project.spawn("bundle/predict.py", *sample_paths(project), "-o", "again.csv").wait()
    assert read(project / "again.csv").equals(submission)


def with_classes(project, classes):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["a", "b", "c"])
    table = table.assign(id=[f"r{row}" for row in range(60)], w=1, y=table["a"], fold=np.arange(60) % 3)
    table.assign(label=np.resize(classes, 60)).to_csv(project / "train.csv", index=False)
    table.drop(columns=["y", "fold"]).to_csv(project / "test.csv", index=False)
    table[["id"]].assign(label=classes[0]).to_csv(project / "sample.csv", index=False)
    tables = ["--train_df", "train.csv", "--test_df", "test.csv", "--sample_submission", "sample.csv"]
    return [*tables, "--target_cols", "label"]


def test_class_numbers_are_voted_on(project):
    postprocess(project, """"label": np.array([3, 5, 7])[(preds * 1000).astype(int) % 3]""")
    project.foldwise(*CV, *with_classes(project, [3, 5, 7]), "--metric", "accuracy")
    votes = zip(*(table["label"] for table in runs_table(project, "predictions_test")), strict=True)
    expected = [str(Counter(sorted(row)).most_common(1)[0][0]) for row in votes]
    assert read(project / "output/cfg_toy/submission.csv")["label"].tolist() == expected


def test_predict_knows_the_classes_that_the_run_recorded(project):
    postprocess(project, """"label_no": -preds, "label_yes": preds, "label_entropy": 99.0""")
    project.foldwise(*CV, *with_classes(project, ["no", "yes"]), "--metric", "accuracy", "--folds", "0,1")
    (project / "train.csv").unlink()
    project.foldwise("predict", "output/cfg_toy", *sample_paths(project), "-o", "again.csv")
    mean = sum(table["label_yes"] for table in runs_table(project, "predictions_test", 2))
    for file in ("again.csv", "output/cfg_toy/submission.csv"):
        assert read(project / file)["label"].tolist() == np.where(mean > 0, "yes", "no").tolist()


RUN_LENGTHS = """[f"{abs(int(value * 1000))} 2" for value in preds]"""


def test_cv_stops_before_a_second_run_that_could_not_be_combined_with_the_first(project):
    postprocess(project, f""""y": {RUN_LENGTHS}""")
    for _ in range(2):
        stopped = project.foldwise(*CV, "--metric", "None", status=2)
        assert "The text in y can be neither averaged nor voted on" in stopped.stderr
        assert not list(project.root.glob("output/cfg_toy/fold[12]/run_*"))
    assert project.run().table("submission")["y"].str.endswith(" 2").all()

    scored = project.foldwise(*CV, "--metric", "None", "--test", False, "--folds", "0,1")
    assert "cannot predict together" in scored.stderr
    refused = project.foldwise("predict", "output/cfg_toy", *sample_paths(project), "-o", "out.csv", status=2)
    assert "The text in y can be neither averaged nor voted on" in refused.stderr


def test_text_that_only_to_submission_reads_stops_cv_at_the_second_run(project):
    to_submission = """
        def to_submission(cfg, predictions):
            return predictions[["id"]].assign(y=predictions["code"])
        """
    postprocess(project, f""""y": preds, "code": {RUN_LENGTHS}""", to_submission)
    assert "The text in code can be" in project.foldwise(*CV, status=2).stderr
    assert not list(project.root.glob("output/cfg_toy/fold2/run_*"))


def test_save_val_data_covers_the_test_outputs(project):
    project.train("-C", "cfg_toy", "--epochs", 1, "--save_val_data", False)
    assert not list(project.run().folder.glob("*_data_*"))
    assert project.run().file("submission", ".csv").exists()
