import random
import shutil
import string
import subprocess
import sys
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import torch

import foldwise as fw
from recipe_parts import batch_of, configure, dataset_of, gradients, net_of

transformers = pytest.importorskip("transformers")


@pytest.fixture
def cfg(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return configure("cfg_tokens", tmp_path)


def write_tiny_roberta(folder):
    """A byte-level tokenizer with a token for each letter, which shares nothing with the sample's."""
    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *string.ascii_lowercase, *".<>"]
    merges = [("Ġ", letter) for letter in string.ascii_lowercase]
    vocabulary += ["".join(pair) for pair in merges]
    config = transformers.RobertaConfig(
        vocab_size=len(vocabulary), hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
    )
    transformers.RobertaModel(config).save_pretrained(folder)
    pd.Series(range(len(vocabulary)), vocabulary).to_json(folder / "vocab.json")
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges), "utf-8")
    return folder


def predictions_of(cfg, df, batch_size=4):
    dataset = dataset_of(cfg, df, "val")
    net = net_of(cfg, dataset).eval()
    rows = range(len(dataset))
    with torch.no_grad():
        preds = [net(batch_of(cfg, dataset, rows[at : at + batch_size]))["preds"] for at in rows[::batch_size]]
    return import_module("pp_tokens").post_process_pipeline(cfg, {"preds": torch.cat(preds)}, df)


def test_the_sample_learns_on_two_ranks_and_submits_each_entity(project):
    project.train("-C", "cfg_tokens", "--fold", 0, "--seed", 0, "--batch_size", 8, "--trackers", "None", ranks=2)
    run = project.run("cfg_tokens")
    assert run.result["score"] > 0.95
    test = fw.read_table(project / "input/sample_tokens/test.jsonl").set_index("id")["tokens"]
    submission = run.table("submission")
    assert list(submission) == ["id", "type", "start", "end"]
    found = {(row.id, row.type, " ".join(test[row.id][row.start : row.end])) for row in submission.itertuples()}
    names = {
        "person": "ada|grace hopper|alan turing|emmy|niels bohr",
        "place": "lima|new york|oslo|rio de janeiro|cape town",
    }
    true = {
        (key, kind, name)
        for key, words in test.items()
        for kind in names
        for name in names[kind].split("|")
        if name in " ".join(words)
    }
    assert len(found ^ true) < 0.05 * len(true)


@pytest.mark.parametrize("overlap", [0, 0.25, 0.9])
def test_windows_fit_and_tag_each_word_once_with_context_on_both_sides(cfg, overlap):
    split = import_module("ds_parts.tokens_windows").split_into_windows
    rng = random.Random(0)
    for _ in range(200):
        size = rng.randint(1, 20)
        lengths = [rng.randint(1, size) for _ in range(rng.randrange(40))]
        windows = split(lengths, size, overlap)
        assert [word for window in windows for word in window.tagged] == list(range(len(lengths)))
        for words, tagged in windows:
            assert set(tagged) <= set(words) and sum(lengths[word] for word in words) <= size
    assert split([1] * 12, 8, 0.5) == [(range(8), range(6)), (range(4, 12), range(6, 12))]


@pytest.mark.parametrize("roberta", [False, True])
def test_words_are_encoded_as_the_tokenizer_encodes_their_text(cfg, tmp_path, roberta):
    if roberta:
        cfg.backbone = write_tiny_roberta(tmp_path / "roberta")
    dataset = dataset_of(cfg, pd.DataFrame({"tokens": ["we met niels bohr"], "labels": ["O O B-person I-person"]}))
    item, encoded = dataset[0], dataset.tokenizer(" we met niels bohr")
    assert item["input_ids"].tolist() == encoded["input_ids"]
    assert item["is_tagged"].nonzero()[:, 0].tolist() == [encoded.word_ids().index(word) for word in range(4)]
    assert [dataset.tags[index] for index in item["target"]] == ["O", "O", "B-person", "I-person"]


def test_every_word_gets_probabilities_however_odd_or_long_the_document(cfg):
    documents = [["ada", "", "\n", "\u200b", "[SEP]", "a" * 99], [], ["lima"] * 100, None, ["oslo"]]
    df = pd.DataFrame({"id": range(5), "tokens": documents})
    predictions = predictions_of(cfg, df)
    assert [array.shape for array in predictions["labels"]] == [(6, 5), (0, 5), (100, 5), (0, 5), (1, 5)]
    for together, alone in zip(predictions["labels"], predictions_of(cfg, df, 1)["labels"], strict=True):
        np.testing.assert_allclose(together, alone, atol=1e-6)
    dataset = dataset_of(cfg, df, "test")
    assert dataset[0]["input_ids"].tolist().count(dataset.tokenizer.sep_token_id) == 1
    assert max(len(item["input_ids"]) for item in dataset) == cfg.max_length
    assert net_of(cfg, dataset)(batch_of(cfg, dataset, [0, 1]))["loss"] == 0


def test_tags_as_numbers_in_any_order_give_the_same_columns(cfg):
    named = dataset_of(cfg, pd.DataFrame({"tokens": ["to new york"], "labels": ["O B-place I-place"]}))
    cfg.classes = ["O", "B-place", "I-place", "B-person", "I-person"]
    numbered = dataset_of(cfg, pd.DataFrame({"tokens": ["['to', 'new', 'york']"], "labels": ["[0, 1, 2]"]}))
    assert (numbered.tags, numbered.targets, numbered.documents) == (named.tags, named.targets, named.documents)


def test_frozen_layers_are_the_lowest_and_the_embeddings(cfg):
    cfg.frozen_layers, cfg.gradient_checkpointing = 1, True
    dataset = dataset_of(cfg)
    net = net_of(cfg, dataset)
    upper = {name for name, _ in net.named_parameters() if name.startswith(("backbone.encoder.layer.1.", "head."))}
    assert set(gradients(net, batch_of(cfg, dataset))) == upper


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"words_col": "words"}, "one of id, tokens"),
        ({"words_col": "id"}, "document n000 has 1 words, but"),
        ({"target_cols": ["tags"]}, "names tags"),
        ({"target_cols": ["tokens"]}, "must be O and those of entities"),
        ({"target_cols": ["labels", "tokens"]}, "the one column"),
        ({"classes": "O,B-person"}, "must be a list"),
        ({"classes": ["O", "person"]}, "none of the table's tags"),
        ({"classes": ["O", "B-person", "I_person"]}, "I_person.. must be spelled"),
        ({"overlap": 64}, "a share of the window"),
        ({"max_length": 2}, "leaves no room"),
        ({"frozen_layers": 3}, "frozen_layers is 3"),
    ],
)
def test_mistakes_are_named(cfg, settings, message):
    vars(cfg).update(settings)
    with pytest.raises(fw.UsageError, match=message):
        net_of(cfg, dataset_of(cfg))


TWO_FOLDS_AND_AN_EMPTY_NOTE = """
make_five_folds = make_sample

def make_sample(folder):
    make_five_folds(folder)
    for name in ("train.jsonl", "test.jsonl"):
        table = pd.read_json(folder / name, lines=True)
        for column in table.filter(["tokens", "labels"]):
            table.at[0, column] = []
        if "fold" in table:
            table["fold"] %= 2
        table.to_json(folder / name, orient="records", lines=True)
"""


@pytest.mark.slow
def test_two_tokenizers_go_through_cv_and_a_blend_to_a_bundle_with_the_same_submission(project, tmp_path):
    write_tiny_roberta(project / "roberta")
    project.append("data/ds_samples/sample_tokens.py", TWO_FOLDS_AND_AN_EMPTY_NOTE)
    flags = ["-C", "cfg_tokens", "--seed", 0, "--trackers", "None", "--eval_epochs", 0]
    project.foldwise("cv", *flags, "--name", "bert", "--max_steps", 22)  # too few, so that they disagree
    project.foldwise("cv", *flags, "--name", "roberta", "--max_steps", 40, "--backbone", "roberta")
    members = ["output/bert", "output/roberta"]
    project.foldwise("blend", *members, "-o", "output/both", "--method", "mean", "--tune", "threshold=0.2:0.8")
    project.foldwise("bundle", "output/both", "-o", tmp_path / "bundle", "--no_trial")
    submissions = [(project / folder / "submission.csv").read_text() for folder in ["output/both", *members]]
    assert len(set(submissions)) == 3 and submissions[0].count("\n") > 50

    shutil.copy(project / "input/sample_tokens/test.jsonl", tmp_path)
    shutil.rmtree(project.root)
    command = [sys.executable, "bundle/predict.py", "--test_df", "test.jsonl", "-o", "out.csv"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "out.csv").read_text() == submissions[0]
