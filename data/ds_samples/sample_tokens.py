"""Synthetic notes that name people and places, and a tiny untrained BERT in place of a download."""

import random
import string
from pathlib import Path
from typing import Any

import pandas as pd

from ds_parts.tiny_bert import write_tiny_bert

DATA_KEYS = ["train_df"]
NAMES = {
    "person": ["ada", "grace hopper", "alan turing", "emmy", "niels bohr"],
    "place": ["lima", "new york", "oslo", "rio de janeiro", "cape town"],
}
SENTENCES = ["person flew to place .", "we met person today .", "it rained in place .", "nothing happened ."]


def settings(folder: Path) -> dict[str, Any]:
    return {
        "train_df": folder / "train.jsonl",
        "test_df": folder / "test.jsonl",
        "sample_submission": folder / "sample_submission.csv",
        "backbone": folder / "tiny_bert",
        "max_length": 32,
        "lr": [5e-3, 5e-3],
    }


def make_sample(folder: Path) -> None:
    rng = random.Random(0)
    table = pd.DataFrame({"id": f"n{row:03d}"} | make_note(rng) for row in range(300))
    train = table[:250].assign(fold=table.index[:250] % 5)
    train.to_json(folder / "train.jsonl", orient="records", lines=True)
    table[250:].drop(columns="labels").to_json(folder / "test.jsonl", orient="records", lines=True)
    (folder / "sample_submission.csv").write_text("id,type,start,end\nn250,person,0,1\n")

    beginnings = {word[:3] for words in table["tokens"] for word in words}  # so that longer words have several tokens
    letters = [f"##{letter}" for letter in string.ascii_lowercase]
    write_tiny_bert(folder / "tiny_bert", sorted(beginnings) + letters)


def make_note(rng: random.Random) -> dict[str, list[str]]:
    words, tags = [], []
    for word in " ".join(rng.choices(SENTENCES, k=rng.randint(1, 5))).split():
        if word in NAMES:
            name = rng.choice(NAMES[word]).split()
            words += name
            tags += [f"B-{word}"] + [f"I-{word}"] * (len(name) - 1)
        else:
            words.append(word)
            tags.append("O")
    return {"tokens": words, "labels": tags}
