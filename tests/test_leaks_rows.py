"""Which rows count as the same. Each table is made as the same data or as other data, so the answer is known."""

import hashlib

import numpy as np
import pandas as pd
import pytest

from foldwise.config.options import Config
from foldwise.core.tables import write_table
from foldwise.predictions.splits import read_config_table
from foldwise.store.leaks.finding import Ancestor, leak_from, leak_in_split
from foldwise.store.leaks.hashing import hash_keys, hash_values
from foldwise.store.leaks.record import Record
from foldwise.store.leaks.rows import Rows

KINDS = ["measured", "text", "label", "files", "categories", "dated"]


def make(kind, rows=300, seed=0):
    """Other seeds give other data under the same ids, file names and dates."""
    rng = np.random.default_rng(seed)
    columns = {
        "measured": {name: rng.normal(size=rows).round(3) for name in "abc"},
        "text": {"text": ["".join(letters) for letters in rng.choice(list("abcdefgh "), (rows, 20))]},
        "label": {},
        "files": {"file": [f"img_{row:05d}.png" for row in range(rows)]},
        "categories": {name: rng.choice(list("uvw"), rows) for name in "abc"},
        "dated": {"day": pd.date_range("2020", periods=rows).astype(str), "t": np.arange(rows) / 10},
    }[kind]
    return pd.DataFrame({"id": range(rows), **columns, "y": rng.integers(0, 2, rows), "fold": np.arange(rows) % 3})


def config(**options):
    return Config(**{"id_col": "id", "target_cols": ["y"], "fold": 0} | options)


def inherited(train, val, most=10**6, parent=None, own=None, **options):
    """Through the bytes of a record. `own` are the training rows that go with `val`."""
    rows = Rows.of(config(**options if parent is None else parent), train).thinned(most)
    record = Record.from_bytes(Record([rows]).to_bytes(), "here")
    return leak_from(Ancestor(record, "a parent", "the parent", ""), config(**options), val, own)


def remade(table):
    return table.assign(fold=np.random.default_rng(9).permutation(table.fold))


@pytest.mark.parametrize("id_col", ["id", None])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_rows_are_known_again_and_other_data_is_not(kind, id_col):
    table = make(kind)
    train = table[table.fold != 0]
    assert inherited(train, table[table.fold == 0], id_col=id_col) is None

    later = remade(table).sample(frac=1, random_state=0).assign(added=1.5)
    val = later[later.fold == 0]
    leak = inherited(train, val, id_col=id_col)
    assert f"{val.id.isin(train.id).sum()} of its 100 validation rows" in leak.cause

    for seed in range(1, 11):
        other = make(kind, seed=seed)
        assert inherited(other, table[table.fold == 0], id_col=id_col) is None, seed


@pytest.mark.parametrize("kind", ["label", "files", "dated"])
@pytest.mark.parametrize("id_col", ["id", None])
def test_other_data_with_a_rare_class_agrees_in_most_rows_and_is_no_leak(kind, id_col):
    def rare(seed):
        return make(kind, 3000).assign(y=np.random.default_rng(seed).random(3000) < 0.02)

    assert inherited(rare(1), rare(2)[::3], id_col=id_col) is None
    assert inherited(rare(1), rare(1)[::3], id_col=id_col)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "feather", "tsv"])
def test_another_format_holds_the_same_rows(tmp_path, suffix):
    table = make("categories").assign(
        x=np.random.default_rng(0).integers(0, 5, 300) / 7,
        day=pd.date_range("2020", periods=300),
        flag=lambda t: t.y > 0,
    )
    table.to_csv(tmp_path / "train.csv", index=False)
    typed = table.astype({"x": "float32", "y": float, "id": str, "a": "category"})
    write_table(typed, tmp_path / f"val.{suffix}")
    train, val = (read_config_table(config(), tmp_path / name) for name in ("train.csv", f"val.{suffix}"))
    assert "300 of its 300" in inherited(train, val).cause


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("measured", lambda table: table.assign(y=1 - table.y)),
        ("measured", lambda table: table.assign(a=table.a * 2)),
        ("measured", lambda table: table.drop(columns=["a", "y"])),
        ("measured", lambda table: table.assign(id=table.id[::-1].to_numpy() + 1000)),
        ("text", lambda table: table.assign(y=0.5)),
        ("label", lambda table: table.assign(y=table.y.mask(table.id < 5, 1 - table.y))),
        ("files", lambda table: table.drop(columns="y")),
    ],
)
def test_rows_that_were_edited_are_still_the_same(kind, change):
    table = make(kind)
    assert inherited(table, change(table))


@pytest.mark.parametrize("kind", ["measured", "text"])
def test_one_shared_row_is_found_among_reused_ids(kind):
    val = make(kind)[::3]
    train = pd.concat([make(kind, seed=1), val[7:8]])
    assert inherited(train, val).cause.endswith("1 of its 100 validation rows (ids 21).")


@pytest.mark.parametrize("kind", ["categories", "measured", "label"])
def test_duplicates_by_chance_are_no_leak_without_ids(kind):
    for seed in range(10):
        table = make(kind, seed=seed).drop(columns="id")
        table = remade(pd.concat([table, table.sample(30, random_state=seed)], ignore_index=True))
        train, val = table[table.fold != 0], table[table.fold == 0]
        assert inherited(train, val) is None
        assert leak_in_split(config(fold=None), train, val) is None


@pytest.mark.parametrize("kind", KINDS)
def test_outside_rows_under_fold_minus_1_may_reuse_the_ids(kind):
    table = pd.concat([make(kind), make(kind, seed=1).assign(fold=-1)])
    assert leak_in_split(config(), table[table.fold != 0], table[table.fold == 0]) is None
    assert inherited(table[table.fold != 0], table[table.fold == 0]) is None
    assert inherited(table[table.fold != 0], table[table.fold == 1])
    doubled = pd.concat([make(kind), make(kind).assign(fold=-1)])
    assert leak_in_split(config(), doubled[doubled.fold != 0], doubled[doubled.fold == 0])


def hashed(table, length=32):
    return table.assign(id=[hashlib.md5(bytes(row)).hexdigest()[:length] for row in table.id])


@pytest.mark.parametrize("length", [8, 32])
def test_telling_ids_decide(length):
    table = hashed(make("label").assign(width=np.arange(300) % 7), length)
    changed = table.assign(y=make("label", seed=1).y, width=512)
    assert "100 of its 100" in inherited(table, changed[::3]).cause
    assert "3 of its 3" in leak_in_split(config(fold=None), table, changed[:3]).cause
    assert inherited(table[table.fold != 0], changed[table.fold == 0]) is None
    assert inherited(table, changed, fold_mode="forward") is None


@pytest.mark.parametrize("ids", [[f"{row:08x}" for row in range(300)], list(map(chr, range(200, 500)))])
def test_counters_in_hex_and_short_ids_do_not_decide(ids):
    assert inherited(make("label").assign(id=ids), make("label", seed=1).assign(id=ids)) is None


@pytest.mark.parametrize("run", [1, 10])
@pytest.mark.parametrize(
    "relabel",
    [
        lambda y: y,
        lambda y: y + 1,
        lambda y: y > 1,
        lambda y: y.map(dict(enumerate("abcde"))),
        lambda y: y.mask(y.index % 4 == 0, (y + 1) % 5),
    ],
)
def test_labels_that_follow_the_old_ones_show_the_same_data_under_counters(relabel, run):
    def images(seed, folder):
        y = np.random.default_rng(seed).integers(0, 5, 300).repeat(run)
        return make("label", len(y)).assign(y=y, path=lambda table: folder + table.id.astype(str))

    val = images(0, "png512/")[::3].assign(y=lambda table: relabel(table.y))
    assert inherited(images(0, "png256/"), val)
    for seed in range(1, 6):
        assert inherited(images(seed, "png256/"), val) is None, seed


def test_other_data_whose_labels_have_the_same_trend():
    def drifting(seed):
        return make("label", 5000).assign(y=np.random.default_rng(seed).random(5000) < np.linspace(0, 1, 5000))

    for seed in range(1, 11):
        assert inherited(drifting(seed), drifting(0)[::5]) is None, seed


def test_few_rows_and_rare_classes_under_counters():
    rare = make("label", 500).assign(y=lambda table: (table.id % 47 == 3).astype(int))
    assert leak_in_split(config(fold=None), rare, rare[:100])
    assert inherited(rare[rare.fold != 0], rare[rare.fold == 1])
    assert inherited(make("label", 30), make("label", 30)[::5])
    train, val = rare[rare.fold != 0], rare[rare.fold == 0]
    for copies in (val[val.y == 1].assign(fold=-1), val[val.y == 1].assign(fold=1), val[val.y == 0][:1].assign(fold=1)):
        assert f"leaks {len(copies)} of" in leak_in_split(config(), pd.concat([train, copies]), val).cause


def test_the_same_whole_table_is_the_same_data_though_its_cells_tell_nothing():
    table = make("label").assign(y=0)
    rows = Rows.of(config(), table[table.fold != 0])
    record = Record([rows.with_held_out(rows.alike(table[table.fold == 0], "id"))])
    parent = Ancestor(Record.from_bytes(record.to_bytes(), "here"), "", "", "")
    for other, fold, leaks in ((table, 0, False), (table, 1, True), (table[:-1], 1, False)):
        assert bool(leak_from(parent, config(), other[other.fold == fold], other[other.fold != fold])) == leaks


@pytest.mark.parametrize("kind", ["label", "files"])
@pytest.mark.parametrize("classes", [2, 10, 100])
def test_tables_that_are_both_sorted_by_class(kind, classes):
    one, other = (make(kind, rows).assign(y=np.arange(rows) * classes // rows) for rows in (1000, 1020))
    assert inherited(one, other[::5]) is None
    assert inherited(one.sample(frac=1, random_state=0), other[::5].sample(frac=1, random_state=0)) is None
    assert inherited(one, one[::5])


@pytest.mark.parametrize("id_col", ["id", None])
@pytest.mark.parametrize("kind", ["measured", "text"])
def test_a_fold_that_was_copied_into_another_under_new_ids(kind, id_col):
    def leak(table):
        table = table.assign(id=range(len(table)))
        table = table if id_col else table.drop(columns="id")
        return leak_in_split(config(id_col=id_col), table[table.fold != 0], table[table.fold == 0])

    table = make(kind)
    assert "100 of its 100" in leak(pd.concat([table, table[table.fold == 0].assign(fold=1)])).cause
    for doubles in (10, 60, 300):
        assert leak(remade(pd.concat([table, table[:doubles]]))) is None


def test_several_rows_for_one_id():
    def boxes(seed):
        return make("categories", 3000, seed).assign(id=np.arange(3000) // 30, fold=np.arange(3000) // 30 % 3)

    table = boxes(0)
    assert leak_in_split(config(), table[table.fold != 0], table[table.fold == 0]) is None
    assert inherited(boxes(1), table[table.fold == 0]) is None
    assert inherited(table[table.fold != 1], table[table.fold == 0])


def test_groups():
    table = make("measured").assign(patient=np.arange(300) // 3)
    train, val = table[table.fold != 0], table[table.fold == 0]
    by_patient = {"group_col": "patient"}
    assert "groups (patient)" in leak_in_split(config(**by_patient), train, val).cause
    assert "groups (patient)" in inherited(train, val.astype({"patient": str}), own=train, **by_patient).cause
    assert inherited(train, val, parent={}, own=train, **by_patient)  # which had no group_col
    assert inherited(train, val.assign(patient=val.patient + 100), parent={}, **by_patient) is None
    external = make("measured", seed=1).assign(patient=table.patient)
    for other in (external, external.assign(id=external.id + 1000)):
        assert inherited(other, val, own=train, **by_patient) is None
    for empty in (None, "", np.nan):
        train = train.assign(patient=[empty, "one"] * 100)
        val = val.assign(patient=[empty, "other"] * 50)
        assert leak_in_split(config(**by_patient), train, val) is None
        assert inherited(train, val, **by_patient) is None


def test_ids_and_groups_recur_in_time_folds_and_rows_do_not():
    shops = make("measured", 100).drop(columns=["y", "fold"])
    table = pd.concat(shops.assign(week=week, y=np.arange(100) % 2, fold=week - 1) for week in range(3))
    forward = {"fold_mode": "forward", "group_col": "id"}
    assert leak_in_split(config(**forward), table[table.fold < 0], table[table.fold == 0]) is None
    assert inherited(table[table.fold < 0], table[table.fold == 0], **forward) is None
    assert inherited(table[table.fold < 1], table[table.fold == 0], **forward)


@pytest.mark.parametrize("id_col", ["id", None])
@pytest.mark.parametrize("kind", ["measured", "label", "categories", "files"])
def test_a_sample_of_a_large_table_serves(kind, id_col):
    table = make(kind, 30_000)
    train = table[table.fold != 0]
    assert len(Rows.of(config(), train).thinned(500)) == 500
    assert inherited(train, table[table.fold == 0], 500, id_col=id_col) is None
    assert inherited(make(kind, 30_000, seed=1), table[table.fold == 0], 500, id_col=id_col) is None
    assert "at least" in inherited(train, table[table.fold == 1], 500, id_col=id_col).cause


def test_the_hashes_of_stored_records_stay_as_they_are():
    assert hash_keys(pd.Series(["a", "7", "007", ""])).tolist() == [
        13950350942979735504,
        17824971123127853533,
        4175678020806771434,
        0,
    ]
    assert hash_values(pd.Series([0.1, 7, None])).tolist() == [2149407685, 3047268829, 0]


def test_columns_of_any_type_are_recorded_or_passed_over():
    table = make("label")
    odd = {
        "lists": [[row] for row in range(300)],
        "arrays": list(np.eye(300)),
        "bytes": [bytes(row) for row in range(300)],
        "zoned": pd.date_range("2020", periods=300, freq="h", tz="Asia/Tokyo").where(table.id > 0),
        "spans": pd.to_timedelta(table.id, unit="s"),
        "nullable": table.id.astype("Int64").mask(table.id == 3),
        "flags": [True, None, False] * 100,
        "huge": [np.inf, 1e300, np.nan] * 100,
        "bins": pd.cut(table.id, 7),
        "arrow": table.id.astype(str).astype("string[pyarrow]").mask(table.id == 3),
        "mixed": [1, "a", None] * 100,
        7: table.id,
    }
    for name, column in odd.items():
        table[name] = column
        assert inherited(table[["id", "y", name]], table), name
    assert inherited(table[:0], table) is None


KEY = ["shopper", "shop"]


def visits(seed=0):
    """Each shopper and each shop is in every fold, and no pair of them is there twice."""
    table = make("measured", seed=seed).drop(columns="id")
    return table.assign(shopper=np.arange(300) // 6, shop=np.tile(list("uvwxyz"), 50))


def test_several_columns_are_one_key():
    table = visits()
    train, val = table[table.fold != 0], table[table.fold == 0]
    assert len(set(Rows.of(config(id_col=KEY), table).ids)) == 300
    assert leak_in_split(config(id_col=KEY), train, val) is None
    assert inherited(train, val, id_col=KEY) is None
    assert inherited(visits(seed=1), val, id_col=KEY) is None

    doubled = pd.concat([train, val[:2].assign(fold=1)])
    assert "shares ids with its training rows: (0, u), (0, x)." in leak_in_split(config(id_col=KEY), doubled, val).cause
    assert "100 of its 100 validation rows (ids (0, u), " in inherited(table, val, id_col=KEY).cause


def test_a_key_is_the_same_in_any_order_and_type():
    table = visits()[[*KEY, "y", "fold"]]
    val = table[table.fold == 0].astype({"shopper": str})
    assert "100 of its 100" in inherited(table, val, parent={"id_col": KEY}, id_col=KEY[::-1]).cause
    assert Rows.of(config(id_col=["shopper"]), table).checksum == Rows.of(config(id_col="shopper"), table).checksum


def test_documents_are_known_by_their_words(tmp_path):
    def documents(seed):
        words = np.random.default_rng(seed).choice(["to", "be", "or", "not", "é"], (300, 12))
        table = pd.DataFrame({"id": range(300), "words": words.tolist(), "y": [["O"] * 12] * 300})
        return table.assign(fold=np.arange(300) % 3)

    table = documents(0)
    write_table(table, tmp_path / "table.parquet")
    stored = read_config_table(config(), tmp_path / "table.parquet")
    val = stored[stored.fold == 0]
    assert leak_in_split(config(), stored[stored.fold != 0], val) is None
    assert inherited(table[table.fold != 0], val) is None
    assert inherited(documents(1), val) is None
    assert "100 of its 100" in inherited(table, val).cause
    assert "100 of its 100" in leak_in_split(config(), stored.assign(id=stored.id + 300, fold=1), val).cause
