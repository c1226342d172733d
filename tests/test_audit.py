import pandas as pd
import pytest

from foldwise.config.options import Config
from foldwise.workflow.check.audit import audit_tables

TRAIN = pd.DataFrame({"id": range(12), "g": list("aabbccddeeff"), "y": [0, 1] * 6, "fold": sorted([0, 1, 2] * 4)})
TEST = pd.DataFrame({"id": ["020", "021"], "g": ["x", "y"]})
SAMPLE = TEST[["id"]].assign(y=0.5)
PSEUDO = pd.DataFrame({"id": [50], "g": "z", "y": 0.7, "fold": -1})
TIMED = TRAIN.assign(fold=TRAIN["fold"] - 1, g="shop")


def changed(row, column, value):
    return TRAIN.assign(**{column: [value if at == row else cell for at, cell in enumerate(TRAIN[column])]})


@pytest.fixture
def audit(tmp_path):
    def saved(name, value):
        if isinstance(value, list):
            return [saved(f"{name}{at}", item) for at, item in enumerate(value)]
        if isinstance(value, pd.DataFrame):
            value.to_csv(path := tmp_path / f"{name}.csv", index=False)
            return str(path)
        return value

    def audit(**changes):
        values = {"train_df": TRAIN, "test_df": TEST, "sample_submission": SAMPLE} | changes
        keys = {"id_col": "id", "group_col": "g", "target_cols": "y", "fold": 0}
        cfg = Config(**keys | {name: saved(name, value) for name, value in values.items()})
        return [(finding.level, finding.message) for finding in audit_tables(cfg)]

    return audit


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"fold": -1},
        {"fold": None},
        {"val_df": TRAIN},
        {"train_df": None, "test_df": None, "sample_submission": None},
        {"train_df": TRAIN[4:].drop(columns="fold"), "val_df": TRAIN[:4].drop(columns="fold"), "fold": None},
        {"train_df": [pd.concat([TRAIN, PSEUDO])] * 3, "val_df": TRAIN},
        {"train_df": TIMED, "fold_mode": "forward"},
    ],
)
def test_sound_tables_give_no_finding(audit, changes):
    assert audit(**changes) == []


@pytest.mark.parametrize(
    ("changes", "level", "message"),
    [
        ({"train_df": changed(1, "id", 0)}, "warning", "several rows for the ids 0"),
        ({"train_df": changed(11, "id", 5)}, "error", "Fold 2 shares ids with its training rows: 5"),
        ({"train_df": changed(0, "g", "f")}, "error", "Fold 0 shares groups (g) with its training rows: f"),
        ({"train_df": changed(0, "id", None)}, "warning", "no id in the rows 1"),
        ({"train_df": changed(0, "y", None)}, "warning", "y in 1 of 12 rows"),
        ({"train_df": changed(0, "y", 2)}, "warning", "Fold 0 has classes that its training rows lack: y=2"),
        ({"train_df": changed(0, "y", 2)}, "warning", "Fold 1 has no rows of the classes y=2"),
        ({"train_df": TRAIN.replace({"fold": {1: 3}})}, "warning", "These folds have no rows: 1"),
        ({"train_df": TRAIN.drop(columns="fold")}, "error", "no fold column"),
        ({"train_df": "absent.csv"}, "error", "absent.csv does not exist"),
        ({"train_df": TIMED, "group_col": None}, "warning", "train on the future"),
        ({"train_df": [TRAIN] * 2, "fold": 2}, "error", "no table for fold 2"),
        ({"train_df": [TRAIN] * 2, "fold": 0}, "error", "no table for fold 2"),
        ({"fold": 7}, "error", "Fold 7 has no rows to validate on"),
        ({"fold_mode": "forward"}, "error", "Fold 0 has no rows to train on"),
        ({"target_cols": "Y"}, "warning", "Did you mean y?"),
        ({"id_col": "ID"}, "warning", "Did you mean id?"),
        ({"val_df": TRAIN[:2].drop(columns="fold"), "fold": None, "group_col": None}, "error", "val_df shares ids"),
        ({"val_df": TRAIN[:2].drop(columns="fold").assign(g="z"), "fold": None}, "warning", "val_df shares ids"),
        ({"test_df": TEST.assign(g="a")}, "warning", "values of g with the test table: a"),
        ({"test_df": TEST.assign(id=["3", "x"]), "sample_submission": None}, "warning", "id with the test table: 3"),
        ({"test_df": TEST.assign(id=[20, 21])}, "error", "leading zeros"),
        ({"test_df": TEST[:1]}, "error", "ids that the test table lacks: 021"),
        ({"sample_submission": SAMPLE[:1]}, "warning", "lacks: 021"),
        ({"sample_submission": SAMPLE.assign(id="020")}, "error", "several rows for the ids 020"),
        ({"sample_submission": SAMPLE.assign(id=["020_5", "021_5"])}, "warning", "postprocess must make them"),
    ],
)
def test_each_fault_is_found_at_its_level(audit, changes, level, message):
    findings = audit(**changes)
    assert any(found == level and message in text for found, text in findings), findings
    assert findings[0][0] == level
