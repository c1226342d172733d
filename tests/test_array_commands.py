"""compare, pseudo, folds, the audit and the report on masks, tags, hard labels and several keys."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats

import foldwise as fw
from foldwise.cli import main
from foldwise.core.tables import write_table
from foldwise.predictions.arrays import as_cells
from foldwise.predictions.table import Predictions
from foldwise.store.leaks.record import Record, record_file
from foldwise.store.leaks.rows import Rows
from foldwise.store.runs import runs_in
from foldwise.workflow.check.audit import audit_tables
from foldwise.workflow.compare import compare
from foldwise.workflow.folds import make_folds
from foldwise.workflow.jobs.project import ProjectSpec
from foldwise.workflow.pseudo import pseudo_label
from foldwise.workflow.report import report
from foldwise.workflow.summary import write_summary
from staged import folder as folder, snapshot, stage_run

KEY = ["case", "view"]
TAGS = ["B-city", "I-city", "O"]
MARKUP = "<img/src=x/onerror=console.error(1)>"


def config(**options):
    return ProjectSpec(Path.cwd(), "cfg_toy", {"train_df": "train.csv", "id_col": KEY} | options).load()


def keys(rows, first=0):
    return pd.DataFrame({"case": first + np.arange(rows) // 2, "view": np.resize(["top", "side"], rows)})


def stage(name, oof, test=None, seed=0, **options):
    """`test` is a function of the fold."""
    if test:
        options |= {"test_df": "test.csv", "sample_submission": None}
    for fold, rows in oof.groupby("fold"):
        cfg = config(name=name, fold=int(fold), seed=seed, **options)
        run = stage_run(cfg)
        Predictions.from_frame(rows.drop(columns="fold"), cfg).save(run.predictions("val"))
        if test:
            Predictions.from_frame(test(fold), cfg).save(run.predictions("test"))
    if not test:
        write_summary(run.path.parent)
    return run.path.parent


def true_masks(rows):
    """Every other one is empty."""
    masks = np.random.default_rng(0).random((rows, 6, 9)) < 0.4
    masks[::2] = False
    return masks


def mask_table(rows=120):
    table = keys(rows).assign(y=[fw.rle_encode(mask) for mask in true_masks(rows)], fold=np.arange(rows) // 2 % 2)
    table.to_csv("train.csv", index=False)
    return table


def blurred(table, noise, seed):
    masks = true_masks(len(table))
    probabilities = (masks + np.random.default_rng(seed).normal(0, noise, masks.shape)).clip(0, 1).astype(np.float16)
    return table.assign(y=as_cells(probabilities))


def dice_by_hand(oof):
    predicted, truth = np.stack(oof.y) > 0.5, true_masks(len(oof))
    areas = predicted.sum((1, 2)) + truth.sum((1, 2))
    return np.where(areas, 2 * (predicted & truth).sum((1, 2)) / areas.clip(1), 1)


OWN_DICE = """
import foldwise as fw

def calc_metric(cfg, predictions, df, pre):
    with open("scored.txt", "a") as file:
        print(len(df), file=file)
    scores = [fw.dice(array, fw.rle_decode(text, (6, 9))) for array, text in zip(predictions.y, df.y)]
    return sum(scores) / len(scores) * FACTOR
"""


@pytest.mark.parametrize(("metric", "factor"), [("dice", None), ("own_dice", 1), ("dice", 100)])
def test_the_gap_between_masks_is_that_of_a_paired_t_test(folder, metric, factor):
    if factor:
        folder.write(f"metrics/{metric}.py", OWN_DICE.replace("FACTOR", str(factor)))
    table = mask_table(400)
    oofs = {"sharp": blurred(table, 0.2, 1), "twin": blurred(table, 0.2, 2), "dull": blurred(table, 0.3, 3)}
    for name, oof in oofs.items():
        stage(name, oof, metric=metric, metric_mode="max")
    Path("scored.txt").write_text("")
    comparison = compare()
    leader, second, dull = comparison.rows
    assert (second.verdict, dull.verdict, comparison.warnings) == ("noise", "worse", [])

    gaps = (dice_by_hand(oofs["dull"]) - dice_by_hand(oofs[leader.name])) * (factor or 1)
    low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert dull.gap == pytest.approx(gaps.mean())
    assert dull.high - dull.low == pytest.approx(high - low, rel=0.35 if factor else 0.15)
    assert sum(map(int, Path("scored.txt").read_text().split())) == (3 * 2 * 400 if factor else 0)


def test_masks_are_compared_on_shared_rows_and_each_at_its_own_threshold(folder):
    table = mask_table()
    oof = blurred(table, 0.25, 1)
    folder.append("configs/cfg_toy.py", "cfg.threshold = 0.5")
    stage("whole", oof, metric="dice")
    stage("half", oof[oof.fold == 0], metric="dice", threshold=1.0)
    half = compare().rows[1]
    assert half.gap == pytest.approx(0.5 - dice_by_hand(oof)[oof.fold == 0].mean())


def test_hard_labels_are_compared_and_reported(folder):
    table = keys(200).assign(y=np.resize(["cat", "dog", "eel"], 200), fold=np.arange(200) // 100)
    table.assign(words=[["a", "b"]] * 200).to_parquet("train.parquet")
    options = {"metric": "accuracy", "train_df": "train.parquet"}
    stage("right", table, **options)
    stage("wrong", table.assign(y=np.where(table.index < 60, "cat", table.y)), **options)
    wrong = compare().rows[1]
    assert (wrong.gap, wrong.verdict) == (pytest.approx(-0.2), "worse")
    view = views()[1]
    assert view["columns"][0] == "(case, view)" and view["worst"][0] == ["(0, side)", 0, "dog", "cat", 1, '["a", "b"]']


def views():
    written = report()
    assert not written.notes
    content = re.search(r'id="content">(.*?)</script>', written.path.read_text(encoding="utf-8"))[1]
    return json.loads(content)["rankings"][0]["errors"]


def pixels(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def stage_masks():
    table = mask_table().assign(photo=[f"{row}.png" for row in range(120)])
    table.to_csv("train.csv", index=False)
    oof = table.drop(columns="photo").assign(y=as_cells(true_masks(120).astype(np.float16)))
    oof.at[7, "y"] = np.roll(oof.y[7], 1, axis=1)
    oof.at[3, "y"] = np.maximum(oof.y[3], np.eye(6, 9, dtype=np.float16))
    Image.fromarray(true_masks(120)[7].astype(np.uint8) * 50).save("7.png")
    stage("masks", oof, metric="dice")
    return oof


def test_the_report_draws_the_worst_masks(folder):
    oof = stage_masks()
    (view,) = views()
    worst, second = view["masks"]
    truth, predicted = true_masks(120)[7], oof.y[7] > 0.5
    assert (worst["id"], worst["fold"], second["id"]) == ("(3, side)", 1, "(1, side)")
    assert worst["score"] == pytest.approx(dice_by_hand(oof)[7], abs=1e-3) and "input" not in second
    np.testing.assert_array_equal(pixels(worst["input"]), truth * 255)
    np.testing.assert_array_equal(pixels(worst["true"]), truth)
    np.testing.assert_array_equal(pixels(worst["predicted"]), predicted)
    np.testing.assert_array_equal(pixels(worst["errors"]), np.select([truth & predicted, truth, predicted], [1, 2, 3]))
    assert sum(view["histogram"]["counts"]) == 120


def test_the_report_draws_a_volumes_worst_slice_and_a_speck_in_a_large_mask(folder):
    truth = np.zeros((700, 650, 3), np.uint8)
    truth[:300, :300] = 1
    truth[600, 600, 1] = 2
    np.save("truth.npy", truth)
    table = keys(2).assign(y="truth.npy", fold=[0, 1])
    table.to_csv("train.csv", index=False)
    predicted = np.stack([truth != 1, truth == 1, truth == 3]).astype(np.float16)
    stage("volumes", table.assign(y=as_cells([predicted] * 2)), metric="dice")
    worst = views()[0]["masks"][0]
    assert (worst["slice"], worst["classes"], worst["pixels"]["missed"]) == ("slice 1 of axis 2", [1, 2], 1)
    assert pixels(worst["errors"]).shape == (234, 217) and (pixels(worst["errors"]) == 2).sum() == 1


def chances(tags, sure=0.9):
    return np.where(np.array(tags)[:, None] == TAGS, sure, (1 - sure) / 2).astype(np.float32)


def with_tags(table, arrays):
    return table.assign(y=as_cells(arrays), y_classes=as_cells([np.array(TAGS)] * len(table)))


def stage_documents():
    words = [["in", "New", "York", MARKUP], ["to", "Rome"], ["word"] * 999 + ["Oslo"], ["fine"]]
    truth = [["O", "B-city", "I-city", "O"], ["O", "B-city"], ["O"] * 999 + ["B-city"], ["O"]]
    predicted = [["O", "B-city", "O", "B-city"], truth[1], ["O"] * 1000, ["O"]]
    table = keys(4).assign(fold=[0, 0, 1, 1])
    write_table(table.assign(words=words, y=truth), "train.jsonl")
    with open("configs/cfg_toy.py", "a") as file:
        print(f"cfg.classes = {TAGS}", file=file)
    stage("tags", with_tags(table, list(map(chances, predicted))), metric="entity_f1", train_df="train.jsonl")


def test_the_report_quotes_the_worst_documents(folder):
    stage_documents()
    (view,) = views()
    assert view["types"] == {"names": ["city"], "counts": {"found": [1], "missed": [2], "spurious": [2]}}
    short, long = view["documents"]
    assert short["true"] == [["in"], ["New York", "city", "missed"], [MARKUP]]
    assert short["predicted"] == [["in"], ["New", "city", "spurious"], ["York"], [MARKUP, "city", "spurious"]]
    assert long["true"] == [["…"], [" ".join(["word"] * 10)], ["Oslo", "city", "missed"]]


def mask_teacher(cells, predicted, **options):
    """Fold 1 predicts the rows in the other order."""
    table = keys(4).assign(fold=[0, 0, 1, 1])
    table.assign(y=cells).to_csv("train.csv", index=False)
    test = keys(len(predicted), first=10)
    test.to_csv("test.csv", index=False)
    oof = table.assign(y=as_cells([predicted[0]] * 4))

    def on_test(fold):
        return test.assign(y=as_cells(predicted[:: -1 if fold else 1]))

    return stage("teacher", oof, on_test, **{"metric": "dice"} | options)


def square(inside, outside=0.0):
    probabilities = np.full((20, 30), outside, np.float16)
    probabilities[2:4, 5:7] = inside
    return probabilities


def added(table):
    return fw.read_table(table.path, KEY).query("is_pseudo == 1")


@pytest.mark.parametrize("metric", ["dice", "own"])
def test_masks_become_run_length_text_and_a_sure_background_gives_no_confidence(folder, metric):
    teacher = mask_teacher(
        ["1 2", "", "4 1 9 3", "7 7"],
        [square(1), square(0.6), square(0.05), square(0.4)],
        metric=metric,
        metric_mode="max",
    )
    first, second = map(added, pseudo_label(teacher, "all"))
    assert list(first.y.fillna("")) == ["103 2 123 2", "103 2 123 2", "", ""] == list(second.y.fillna(""))[::-1]
    first, second = map(added, pseudo_label(teacher, "sure", confidence=0.8))
    assert first[KEY].to_numpy().tolist() == [[10, "top"], [11, "top"]] and list(second.view) == ["side", "side"]
    assert len(added(pseudo_label(teacher, "sure", confidence=0.74)[0])) == 3  # 2 x 0.6 / 1.6


@pytest.mark.parametrize("suffix", [".png", ".tif", ".npy", ".nii.gz"])
def test_masks_become_files_like_the_tables_own(folder, suffix):
    labels = np.random.default_rng(0).integers(0, 3, (2, 3, 4, 5), np.uint8)
    if suffix == ".png":
        labels = labels[:, 0]
    Path("disk/input").mkdir(parents=True)
    Path("input").symlink_to("disk/input")
    if suffix == ".npy":
        np.save("input/a.npy", labels[0])
    elif suffix == ".png":
        Image.fromarray(labels[0]).save("input/a.png")
    elif suffix == ".tif":
        pytest.importorskip("tifffile").imwrite("input/a.tif", labels[0], photometric="minisblack")
    else:
        nibabel = pytest.importorskip("nibabel")
        nibabel.save(nibabel.Nifti1Image(labels[0], np.eye(4)), "input/a.nii.gz")
    folder.append("configs/cfg_toy.py", "cfg.data_folder = 'input'")
    one_hot = [np.stack([each == label for label in range(3)]).astype(np.float16) for each in labels]
    teacher = mask_teacher([f"a{suffix}"] * 4, [one_hot[0], 0.5 * one_hot[1] + 0.5 / 3])
    cells = added(pseudo_label(teacher, "pl")[0]).y
    assert all(cell.endswith(suffix) for cell in cells)
    np.testing.assert_array_equal([fw.read_mask(config(), cell, ()) for cell in cells], labels)

    (cell,) = added(pseudo_label(teacher, "pl", confidence=0.9)[0]).y
    assert [file.name for file in Path("pl/masks").iterdir()] == [Path(cell).name]


def test_files_beside_the_tables_are_found_from_the_new_ones(folder, capsys):
    folder.append("configs/cfg_toy.py", "cfg.data_folder = cfg.test_data_folder = None\ncfg.image_col = 'view'")
    teacher = mask_teacher(["1 2", "", "4 1", "7 7"], [square(1), square(1)], test_data_folder="elsewhere")
    assert main(["pseudo", str(teacher), "-o", "pl"]) == 0
    assert "with --data_folder . --train_df pl/" in capsys.readouterr().out
    assert list(pd.read_csv("pl/train_fold0.csv").view[3:]) == ["side", "elsewhere/top", "elsewhere/side"]


@pytest.mark.parametrize(
    ("predicted", "flags", "cause"),
    [
        (square(1) > 0, "--confidence 0.5", "needs probabilities"),
        (square(np.nan), "", "NaN or infinite"),
        (square(9, -9), "", "Apply a sigmoid"),
        (square(0.6), "--confidence 0.9", "The surest has 0.75"),
        (np.stack([1 - square(1), square(0), square(1)]), "", "several classes"),
    ],
)
def test_masks_that_give_no_label_are_refused(folder, capsys, predicted, flags, cause):
    teacher = mask_teacher(["1 2", "", "4 1", "7 7"], [predicted] * 2)
    before = snapshot(".")
    assert main(["pseudo", str(teacher), "-o", "pl", *flags.split()]) == 2
    assert cause in capsys.readouterr().err and snapshot(".") == before and not Path("pl").exists()


@pytest.mark.parametrize(
    ("file", "cell", "label"),
    [
        ("train.jsonl", ["O", "B-city"], ["B-city", "I-city", "O"]),
        ("train.parquet", [2, 0], [0, 1, 2]),
        ("train.csv", "O B-city", "B-city I-city O"),
        ("train.csv", "['O', 'B-city']", "['B-city', 'I-city', 'O']"),
    ],
)
def test_tags_are_written_like_the_tables_own_and_the_least_sure_word_decides(folder, file, cell, label):
    folder.append("configs/cfg_toy.py", f"cfg.classes = {TAGS}")
    table = keys(4).assign(fold=[0, 0, 1, 1])
    write_table(table.assign(y=[cell] * 4), file)
    test = keys(2, first=10)
    test.to_csv("test.csv", index=False)
    predicted = [chances(TAGS), np.concatenate([chances(["O"] * 50, 0.99), chances(["B-city"], 0.7)])]
    oof = with_tags(table, [chances(["O", "O"])] * 4)
    teacher = stage("teacher", oof, lambda fold: with_tags(test, predicted), metric="entity_f1", train_df=file)
    (written,) = added(pseudo_label(teacher, "pl", confidence=0.8)[0]).y
    assert np.array_equal(written, label)
    assert len(added(pseudo_label(teacher, "pl")[0])) == 2


def test_lists_of_numbers_are_labels_and_have_errors(folder):
    folder.write("metrics/own.py", "def calc_metric(cfg, predictions, df, pre):\n    return 1.0")
    table = keys(4).assign(y=[[1.0, 2.0], [0.5], [3.0, 3.0], [0.0]], fold=[0, 0, 1, 1])
    table.to_parquet("train.parquet")
    test = keys(2, first=10)
    test.to_csv("test.csv", index=False)
    oof = table.assign(y=as_cells([np.ones(len(cell)) for cell in table.y]))
    predicted = test.assign(y=as_cells([np.array([0.25, 4]), np.zeros(3)]))
    teacher = stage("lists", oof, lambda _: predicted, metric="own", metric_mode="min", train_df="train.parquet")
    assert list(map(list, added(pseudo_label(teacher, "pl")[0]).y)) == [[0.25, 4], [0, 0, 0]]
    assert [line[2] for line in views()[0]["worst"]] == [2, 1, 0.5, 0.5]


def test_hard_labels_are_voted_on_and_spelled_as_in_the_table(folder, capsys):
    table = keys(4).assign(y=["03", "07", "03", "05"], fold=[0, 0, 1, 1])
    table.to_csv("train.csv", index=False)
    test = keys(2, first=10)
    test.to_csv("test.csv", index=False)
    for seed, labels in enumerate([[3, 7], [7, 7], [7, 3]]):
        teacher = stage(
            "teacher", table.astype({"y": int}), lambda _, y=labels: test.assign(y=y), seed, metric="accuracy"
        )
    written = pd.read_csv(pseudo_label(teacher, "pl")[0].path, dtype=str)
    assert list(written.y) == [*table.y, "07", "07"]
    assert main(["pseudo", str(teacher), "-o", "pl", "--confidence", "0.9"]) == 2
    assert "predicted as a label" in capsys.readouterr().err


def test_a_fold_is_refused_the_masks_of_another_folds_teacher(folder):
    teacher = mask_teacher(["1 2", "3 3", "4 1", "7 7"], [square(1), square(0)])
    table = fw.read_table("train.csv", KEY)
    for run in runs_in(teacher):
        Record([Rows.of(config(), table[table.fold != run.fold])]).save(record_file(run.folder))
    paths = [str(each.path) for each in pseudo_label(teacher, "pl")]

    def errors(train_df):
        findings = audit_tables(config(train_df=train_df, metric="dice", test_df=None, sample_submission=None))
        return [finding.message for finding in findings if finding.level == "error"]

    assert not errors(paths)
    (leak,) = errors(paths[0])
    assert "Fold 1 would leak: the teachers" in leak and "(1, top), (1, side)" in leak


@pytest.mark.parametrize("kind", ["run lengths", "files", "tags", "tags as text", "lists"])
def test_the_audit_takes_no_masks_or_lists_for_classes(folder, kind):
    table = mask_table(12)
    tags = [["O"] * row + ["B-city"] for row in range(12)]
    cells = {
        "run lengths": table.y.replace("", None),
        "files": [f"masks/{row}.png" for row in range(12)],
        "tags": tags,
        "tags as text": list(map(" ".join, tags)),
        "lists": [[row, 0.5] for row in range(12)],
    }
    table.assign(y=cells[kind]).to_parquet("train.parquet")
    keys(4, first=10).to_csv("test.csv", index=False)
    keys(4, first=10).assign(y="").to_csv("sample.csv", index=False)
    tables = {"train_df": "train.parquet", "test_df": "test.csv", "sample_submission": "sample.csv"}
    assert audit_tables(config(metric="own", **tables)) == []


def test_the_audit_goes_by_all_key_columns(folder):
    table = keys(12).assign(y=np.arange(12) / 7, fold=np.arange(12) % 2)
    pd.concat([table, table[:1].assign(fold=1)]).to_csv("train.csv", index=False)
    keys(4, first=10).to_csv("test.csv", index=False)
    keys(3, first=11).assign(y=0).to_csv("sample.csv", index=False)
    told = " ".join(each.message for each in audit_tables(config(test_df="test.csv", sample_submission="sample.csv")))
    assert "several rows for the ids (0, top)." in told and "shares ids with its training rows: (0, top)." in told
    assert "ids that the test table lacks: (12, top)." in told


def test_folds_balance_the_masks_areas_and_the_entities_types(folder, capsys):
    areas = np.where(np.arange(200) % 2, 0, np.arange(1, 201) ** 2)
    table = pd.DataFrame({"y": [f"3 {area}" if area else None for area in areas]})
    table.to_csv("train.csv", index=False)
    assert main(["folds", "train.csv", "-o", "folds.csv", "--stratify", "y"]) == 0
    told = capsys.readouterr()
    assert "y area mean" in told.out and "classes" not in told.out and not told.err
    by_fold = pd.Series(areas).groupby(pd.read_csv("folds.csv", skip_blank_lines=False).fold)
    assert set(by_fold.apply(np.count_nonzero)) == {20} and np.ptp(by_fold.mean()) < 0.1 * areas.mean()

    tags = pd.DataFrame({"y": [["O"] * row + ["B-city" if row % 10 else "B-pet"] for row in range(50)]})
    assert sorted(make_folds(tags, stratify="y").fold[::10]) == [0, 1, 2, 3, 4]
    with pytest.raises(fw.UsageError, match="each mask's area or class"):
        make_folds(pd.DataFrame({"y": [f"{row}.png" for row in range(20)]}), stratify="y")
