import gzip
import itertools
import pickle
import shutil
from collections import Counter
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch
from scipy.stats import spearmanr

import foldwise as fw
from harness import largest_difference
from recipe_parts import batch_of, configure, dataset_of, gradients, net_of

pytestmark = pytest.mark.slow

SAMPLE = ["-C", "cfg_dna", "--fold", 0, "--seed", 0]
FASTA = ">chr1:10-16(-) activity=1.5\r\nacg\r\nTNR\r\n\r\n>peak::chr2:5-7 a note activity=2\nGU\n>chr3:0-8(+)\nAACCGGTT"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cfg(tmp_path):
    return configure("cfg_dna", tmp_path)


def prepared(name, content, **overrides):
    Path(name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    settings = {"sequences": name, "train_df": "train.csv", "seq_len": 6, "n_folds": 2, "chunk_size": 2}
    return configure("cfg_dna", Path(), **settings | overrides)


def letters(item):
    return "".join("ACGT"[base.argmax()] if base.any() else "N" for base in item["input"].T)


def test_the_sample_learns_on_two_ranks_and_predicts_again_from_plain_sequences(project):
    project.train(*SAMPLE, "--batch_size", 32, "--num_workers", 1, "--separate_heads", ranks=2)
    run = project.run("cfg_dna")
    table = run.table("predictions_val")
    for target in ("activity", "silencing"):
        expected = spearmanr(table[target], table[f"observed_{target}"]).statistic
        assert run.result["metrics"][f"spearman_{target}"] == pytest.approx(expected) and expected > 0.8
    assert table["id"].tolist() == [f"{r.chr}:{r.start}-{r.end}({r.strand})" for r in table.itertuples()]
    rates = run.logged("lr")
    assert rates[0] == pytest.approx(1e-5) and max(rates) == rates[13] == pytest.approx(1e-2) and rates[-1] < 1e-4

    sequences = (project / "input/sample_dna/test.fa").read_text().splitlines()[1::2]
    pd.DataFrame({"sequence": sequences}).rename_axis("id").to_csv(project / "new.csv")
    shutil.rmtree(project / "input")
    again = ["--train", False, "--val", False, "--sample_data", None, "--separate_heads", "--test_df", "new.csv"]
    again += ["--seq_len", 64, "--target_cols", "activity,silencing"]
    project.train(*SAMPLE, *again, "--pretrained_weights", run.file("checkpoint_last", ".pth"), "--name", "again")
    new = project.run("again").table("predictions_test")
    assert list(new) == ["id", "activity", "silencing"]
    assert new["activity"].tolist() == pytest.approx(run.table("predictions_test")["activity"].tolist(), abs=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_penalty_on_two_ranks_is_that_of_one_rank_with_accumulation(project, precision):
    flags = [*SAMPLE, "--gradient_penalty", 1, "--amp_dtype", precision, "--optimizer", "SGD", "--max_steps", 8]
    flags += ["--batch_size", 8, "--branch_channels", 4, "--kmer_size", 3, "--val", False, "--test", False]
    project.train(*flags, "--name", "two", ranks=2)
    project.train(*flags, "--name", "one", "--grad_accumulation", 2)
    runs = [project.run(name) for name in ("one", "two")]
    assert runs[1].result["steps"] >= 3 and min(runs[1].logged("gradient_loss")) > 0
    if precision == "fp16":  # each rank's share of the loss is twice as large, so other first steps overflow
        assert runs[0].logged("gradient_loss")[0] == pytest.approx(runs[1].logged("gradient_loss")[0])
        return
    weights = [
        {name: value for name, value in run.weights().items() if "running" not in name and "tracked" not in name}
        for run in runs
    ]
    assert largest_difference(*weights) < 1e-5


def test_the_penalty_estimates_the_jacobians_norm_and_its_gradient_lowers_it(cfg):
    cfg.dropout = 0
    dataset = dataset_of(cfg)
    net, batch = net_of(cfg, dataset), batch_of(cfg, dataset, range(4))

    def exact():
        jacobian = torch.autograd.functional.jacobian(lambda bases: net.paths(bases).mean(dim=0), batch["input"])
        return jacobian.square().sum().item() / 8

    plain, before = gradients(net, batch), exact()
    cfg.gradient_penalty = 1.0
    assert sum(net(batch)["gradient_loss"].item() for _ in range(60)) / 60 == pytest.approx(before, rel=0.2)
    for name, gradient in gradients(net, batch).items():
        net.get_parameter(name).data -= 0.01 * (gradient - plain[name])
    assert exact() < 0.99 * before


@pytest.mark.parametrize("name", ["peaks.fa", "peaks.fasta.gz"])
def test_fasta_gives_centred_sequences_regions_and_targets(name):
    cfg = prepared(name, FASTA)
    dataset = dataset_of(cfg, mode="val")
    assert [letters(dataset[row]) for row in range(3)] == ["ACGTNN", "NNGTNN", "ACCGGT"]
    assert dataset.df[["chr", "start", "end", "strand", "activity"]].fillna("").to_numpy().tolist() == [
        ["chr1", 10, 16, "-", 1.5],
        ["chr2", 5, 7, "", 2.0],
        ["chr3", 0, 8, "+", ""],
    ]
    assert letters(pickle.loads(pickle.dumps(dataset))[2]) == "ACCGGT"  # as a spawned worker gets it, after use


def test_a_table_may_be_keyed_by_its_place():
    Path("notes.csv").write_text("chr,start,activity\nc2,5,3\nc1,9,2\nc1,5,1\n")
    table = "chr,start,sequence\nc1,5,AC\nc1,9,GT\nc2,5,AA\n"
    cfg = prepared("peaks.csv", table, annotations="notes.csv", id_col=["chr", "start"])
    rows = dataset_of(cfg).df
    assert rows["activity"].tolist() == [1, 2, 3]
    cfg.target_cols = ["activity"]
    postprocess = fw.import_plugin(cfg, "post_process_pipeline")
    predictions = postprocess.post_process_pipeline(cfg, {"preds": torch.ones(3)}, rows)
    assert list(predictions) == ["chr", "start", "activity", "observed_activity"]


def test_annotations_are_joined_by_id():
    Path("notes.csv").write_text("id,chrom,activity\n7,chrX,2\n007,chr1,1\n9,chr1,3\n")
    cfg = prepared("peaks.fa", ">007\nAC\n>7\nGT\n", annotations="notes.csv")
    assert dataset_of(cfg).df[["id", "chr", "activity"]].to_numpy().tolist() == [["007", "chr1", 1], ["7", "chrX", 2]]


@pytest.mark.parametrize(("fold_by", "column"), [("chromosome", "chr"), ("chunk", "chunk"), ("table", "activity")])
def test_folds_keep_their_groups_whole(fold_by, column):
    rows = "".join(f"chr{n % 6},ACGT,{n % 3},{n % 3}\n" for n in range(24))
    cfg = prepared("table.csv", "chrom,sequence,activity,fold\n" + rows, fold_by=fold_by, n_folds=3, chunk_size=4)
    table = dataset_of(cfg).df
    assert table.groupby(column)["fold"].nunique().max() == 1
    assert table["fold"].value_counts().to_dict() == {0: 8, 1: 8, 2: 8}


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("ACGT\n", {}, "does not start with >"),
        ("", {}, "holds no sequences"),
        (">a\nACXT\n", {}, "a holds 'X'"),
        (">a\n>b\nAC\n", {}, "a is empty"),
        (">a\nAC\n>b\nAC\n>a\nAC\n", {}, "the id a twice"),
        (">a\nAC\n>b\nAC\n", {}, "needs a chr for every sequence"),
        (FASTA, {"n_folds": 4}, "cannot fill 4 folds"),
        (FASTA, {"test_sequences": "peaks.fa", "test_df": "peaks.fa"}, "a new file"),
        (FASTA, {"sequences": "absent.fa"}, "Cannot read absent.fa"),
    ],
)
def test_bad_input_is_named_and_leaves_no_table(content, settings, message):
    with pytest.raises(fw.UsageError, match=message):
        prepared("peaks.fa", content, **settings)
    assert not Path("train.csv").exists() and Path("peaks.fa").read_bytes() == content.encode()


@pytest.mark.parametrize("change", [{"seq_len": 8}, {"fold_by": "chunk"}, {"sequences": "other.fa"}])
def test_data_is_prepared_again_for_other_settings_or_refused_if_it_has_no_record(change):
    prepared("peaks.fa", FASTA)
    Path("other.fa").write_text(FASTA.replace("AACC", "CCAA"))
    dataset_of(prepared("peaks.fa", FASTA, **change))
    (record,) = Path().rglob(".*.prepared.json")
    record.unlink()
    with pytest.raises(fw.UsageError, match="was prepared with"):
        dataset_of(prepared("peaks.fa", FASTA))


@pytest.mark.parametrize("both", [True, False])
def test_reverse_complement_in_training_and_prediction(both):
    cfg = prepared("peaks.fa", FASTA, reverse_complement=both)
    dataset = dataset_of(cfg)
    net = net_of(cfg, dataset).eval()
    for weight in net.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    assert {letters(dataset[0]) for _ in range(30)} == ({"ACGTNN", "NNACGT"} if both else {"ACGTNN"})
    strands = dataset_of(cfg, pd.DataFrame({"sequence": ["AAACAG", "CTGTTT"]}), "test")
    assert torch.allclose(*net(batch_of(cfg, strands, [0, 1]))["preds"], atol=1e-6) == both


@pytest.mark.parametrize("k", [2, 3, 6])
def test_kmers_are_counted_as_in_the_text(k):
    sequence = "ACGTTTTTTTTNACGTTAGC"
    cfg = prepared("peaks.fa", FASTA, seq_len=len(sequence))
    bases = batch_of(cfg, dataset_of(cfg, pd.DataFrame({"sequence": [sequence]}), "test"), [0])["input"]
    found = Counter(sequence[start : start + k] for start in range(len(sequence)))
    expected = [found["".join(word)] for word in itertools.product("ACGT", repeat=k)]
    assert import_module("mdl_dna").KmerPath(k, 1).count(bases)[0].tolist() == expected


@pytest.mark.parametrize("separate", [True, False])
def test_a_missing_output_trains_nothing_of_its_own(cfg, separate):
    cfg.separate_heads, cfg.kmer_size = separate, 0
    dataset = dataset_of(cfg)
    batch = batch_of(cfg, dataset)
    batch["target"][:, 1] = torch.nan
    found = gradients(net_of(cfg, dataset), batch)
    last = torch.cat(
        [gradient for name, gradient in found.items() if name.startswith("heads") and name.endswith(".2.weight")]
    )
    assert last[0].abs().sum() > 0 and not last[1].any()
    assert ("heads.1.0.weight" in found) == separate
