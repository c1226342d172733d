"""What is scored is what is shipped, after each step of random histories of commands, kills and edits.

FOLDWISE_TEST_HISTORIES gives the number of histories. Each is drawn from its own number as the seed.
"""

import json
import os
import random
import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

from harness import Run
from reference import Reference, read_trace

HISTORIES = int(os.environ.get("FOLDWISE_TEST_HISTORIES", 4))
FOLDS = (0, 1)
TABLES = ["--test_df", "input/sample_toy/test_df.csv", "--sample_submission", "input/sample_toy/sample_submission.csv"]
TTA_SHIFT = 0.25
MODEL = f"""
SCALE = 1.0

class Net(Net):
    def forward(self, batch):
        cfg, output = self.cfg, super().forward(batch)
        if self.training:
            happen("step", cfg, settings=[cfg.lr, SCALE, cfg.fold])
        output["preds"] = output["preds"] * SCALE + {TTA_SHIFT} * cfg.tta
        return output
"""


class History:
    """The competitor's moves, and what an onlooker expects of them."""

    def __init__(self, project, seed):
        self.project, self.rng = project, random.Random(seed)
        self.experiment = project / "output/cfg_toy"
        self.settings = {"lr": 0.05, "scale": 1.0, "metric": "rmse"}
        self.earlier_settings = []
        self.blends = {}  # each one's submission, as it was made
        self.verified = {}
        project.append("models/mdl_toy.py", MODEL)
        project.append("configs/cfg_toy.py", "cfg.lr = 0.05\ncfg.metric = 'rmse'\ncfg.tta = False")
        if seed % 2 == 0:  # an undeclared key must be as safe
            project.append("configs/cfg_toy.py", "cfg.predict_keys = ['tta']")

    def command(self, *argv, status=0, **env):
        return self.project.spawn(*argv, "-C", "cfg_toy", env={"TOY_TRACE": "trace"} | env).wait(status)

    def train(self):
        fold = self.rng.choice(FOLDS)
        self.command("train.py", "--fold", fold)
        self.assert_is_as_set(fold, tta=False)

    def kill(self):
        """In the second epoch, or while it predicts the test rows. A finished run comes to neither."""
        moment = self.rng.choice(["forward:40:kill", "load_test:0:kill"])
        outcome = self.command("train.py", "--fold", self.rng.choice(FOLDS), status=None, TOY_AT=moment)
        assert outcome.status in (0, -9), outcome.text

    def comment(self):
        for file in ("models/mdl_toy.py", "data/ds_toy.py", "metrics.py", "train.py", "configs/cfg_toy.py"):
            self.project.append(file, f"# note {self.rng.random()}")

    def edit(self, keys=("lr", "scale", "metric")):
        key = self.rng.choice(keys)
        values = {"lr": [0.05, 0.02], "scale": [1.0, 0.5], "metric": ["rmse", "mae"]}[key]
        self.earlier_settings.append(self.settings)
        self.write(self.settings | {key: next(value for value in values if value != self.settings[key])})

    def try_other_weights(self):
        self.edit(["lr", "scale"])
        self.train()

    def return_to_the_start(self):
        while self.earlier_settings:
            self.go_back()
        self.cv()

    def go_back(self):
        if self.earlier_settings:
            self.write(self.earlier_settings.pop())

    def write(self, new):
        old, self.settings = self.settings, new
        self.project.edit("models/mdl_toy.py", f"SCALE = {old['scale']}", f"SCALE = {new['scale']}")
        for key in ("lr", "metric"):
            self.project.edit("configs/cfg_toy.py", f"cfg.{key} = {old[key]!r}", f"cfg.{key} = {new[key]!r}")

    def tta(self):
        fold = self.rng.choice(FOLDS)
        outcome = self.command("train.py", "--fold", fold, "--tta", "--train", False, status=None)
        assert outcome.status == 0 or re.search("has not finished|no finished run", outcome.stderr), outcome.text

    def cv(self):
        self.command("-m", "foldwise", "cv", "--folds", "0,1")
        errors = np.concatenate([self.assert_is_as_set(fold, tta=False) for fold in FOLDS])
        summary = json.loads((self.experiment / "cv.json").read_text())
        assert summary["score"] == pytest.approx(score_of(errors, self.settings["metric"]), rel=1e-5)
        assert self.predicts(self.experiment) == (self.experiment / "submission.csv").read_text()

    def blend(self):
        self.cv()
        out = self.project / f"output/blend{len(self.blends)}"
        self.project.foldwise("blend", self.experiment, "-o", out)
        self.blends[out] = (out / "submission.csv").read_text()

    def predicts(self, folder):
        """None if it refuses."""
        outcome = self.project.foldwise("predict", folder, *TABLES, "-o", "out.csv", "--jobs", 2, status=None)
        assert outcome.status in (0, 2), outcome.text
        if outcome.status:
            return None
        return (self.project / "out.csv").read_text()

    def shipped(self, run, table):
        """What the run's checkpoint, saved source and saved config give for these rows, by plain torch."""
        reference = Reference(self.project, table=table)
        reference.net.load_state_dict(run.weights())
        scale = float(re.search(r"SCALE = (.*)", (run.file("source") / "models/mdl_toy.py").read_text())[1])
        config = json.loads(run.file("config", ".json").read_text())
        with torch.no_grad():
            values = reference.predict(reference.table.index).numpy() * scale + TTA_SHIFT * config["tta"]
        return reference.table.assign(predicted=values), config | {"scale": scale}

    def assert_scored_as_shipped(self, run, fold):
        rows, settings = self.shipped(run, "input/sample_toy/train_df.csv")
        errors = (rows.predicted - rows.y)[rows.fold == fold].to_numpy()
        assert run.result["score"] == pytest.approx(score_of(errors, settings["metric"]), rel=1e-5)
        test, _ = self.shipped(run, "input/sample_toy/test_df.csv")
        submission = run.table("submission").set_index("id")["y"]
        assert submission.to_numpy() == pytest.approx(test.predicted[submission.index].to_numpy(), abs=1e-5)
        return errors, settings

    def assert_is_as_set(self, fold, tta):
        errors, settings = self.assert_scored_as_shipped(self.project.run(fold=f"fold{fold}"), fold)
        assert {key: settings[key] for key in [*self.settings, "tta"]} == self.settings | {"tta": tta}
        return errors

    def assert_the_guarantee(self):
        results = sorted(self.experiment.glob("fold*/result_seed1.json"))
        for file in results:
            self.assert_scored_as_shipped(Run(file.parent), int(file.parent.name[-1]))
        if (self.project / "trace").exists():
            starts = Counter(tuple(line["settings"]) for line in read_trace(self.project, "step") if line["seen"] == 0)
            assert set(starts.values()) <= {1}, starts

        runs = {file: file.read_bytes() for file in self.experiment.rglob("r*_seed1.json")}
        if runs == self.verified:  # no command has touched one
            return
        self.verified = runs
        for out, submission in self.blends.items():
            assert self.predicts(out) == submission == (out / "submission.csv").read_text()
        predicted = self.predicts(self.experiment)
        if predicted is not None:
            self.assert_is_a_scored_submission(results)

    def assert_is_a_scored_submission(self, results):
        """That of cv, if it has made one, and else the mean of the finished runs'."""
        expected = pd.concat(Run(file.parent).table("submission") for file in results).groupby("id")["y"].mean()
        predicted = pd.read_csv(self.project / "out.csv", index_col="id")["y"]
        assert predicted.to_numpy() == pytest.approx(expected[predicted.index].to_numpy(), abs=1e-5)


def score_of(errors, metric):
    if metric == "mae":
        return np.abs(errors).mean()
    return np.sqrt((errors**2).mean())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(HISTORIES))
def test_the_guarantee_holds_after_each_step(project, seed):
    history = History(project, seed)
    moves = ["train", "kill", "comment", "edit", "try_other_weights", "go_back", "tta", "cv"]
    history.rng.shuffle(moves)
    first = history.rng.choice(["train", "kill", "comment"])
    for move in [first, "blend", *moves, "return_to_the_start"]:
        print(move, history.settings)
        getattr(history, move)()
        history.assert_the_guarantee()
