"""Every item is evaluated once, in order and in the same batches, on any number of ranks."""

import pandas as pd
import pytest
import torch

from reference import Reference, read_trace

TRACE = {"TOY_TRACE": "trace"}


def with_validation_rows(project, rows):
    project.write(
        "make.py",
        f"""
        from data.sample_toy import table
        table({rows}, 5, "v").drop(columns="fold").to_csv("val.csv", index=False)
        """,
    )
    project.spawn("make.py").wait()
    return ["-C", "cfg_toy", "--val_df", "val.csv", "--epochs", 1]


@pytest.mark.parametrize(("rows", "flags"), [(21, []), (1, []), (21, ["--eval_ddp", False]), (21, ["--weighted"])])
def test_two_ranks_score_the_whole_set_with_the_checkpoints_batchnorm(project, rows, flags):
    project.train(*with_validation_rows(project, rows), "--batchnorm", *flags, ranks=2, env=TRACE)

    run, ids = project.run(), [f"v{row}" for row in range(rows)]
    reference = Reference(project, batchnorm=True, weighted="--weighted" in flags, table="val.csv")
    reference.net.load_state_dict(run.weights())
    reference.net.eval()
    expected, outputs = reference.predict(ids).detach(), run.load("val_data")
    assert outputs["ids"] == run.table("predictions_val")["id"].tolist() == ids
    assert torch.allclose(outputs["preds"], expected, atol=1e-6)
    assert run.result["val_loss"] == pytest.approx(reference.loss(ids).item(), rel=1e-5)
    assert run.result["score"] == pytest.approx(((expected.numpy() - reference.table.y) ** 2).mean() ** 0.5, rel=1e-5)
    batches = read_trace(project, "val")
    assert sorted(line["ids"] for line in batches) == sorted(ids[start : start + 4] for start in range(0, rows, 4))
    assert {line["rank"] for line in batches} == ({0} if rows == 1 or "--eval_ddp" in flags else {0, 1})


@pytest.mark.parametrize("on_disk", [False, True])
def test_outputs_of_every_shape_are_joined_in_order(project, on_disk):
    if on_disk:
        project.append("configs/cfg_toy.py", "from foldwise.core import mapped\nmapped._BYTES_IN_MEMORY = 0")
        project.append("configs/cfg_toy.py", "mapped._CHUNK_BYTES = 256")
    project.append(
        "postprocess/pp_stock.py",
        f"""
        from foldwise.core.mapped import file_of

        def post_process_pipeline(cfg, val_data, val_df, stock=post_process_pipeline):
            for tensor in (val_data["twice"], *val_data["ragged"], *val_data["split"][1:]):
                assert bool(file_of(tensor.numpy())) is {on_disk}
            return stock(cfg, val_data, val_df)
        """,
    )
    project.append(
        "models/mdl_toy.py",
        """
        import numpy as np

        class Net(Net):
            def forward(self, batch):
                output = super().forward(batch)
                rows = torch.tensor([int(name[1:]) for name in batch["id"]])
                return output | {
                    "twice": rows.repeat_interleave(2),
                    "ragged": rows[:, None].repeat(1, 1 + int(rows[0]) % 3).half(),
                    "first": rows[0],
                    "nested": {"numpy": rows.numpy(), "tuples": [(np.float32(row), "x") for row in rows]},
                    "pair": (rows.half(), (rows * 2, None)),
                    "split": rows.repeat_interleave(rows).split(rows.tolist()),
                    "loss": output["loss"] if self.training else float(rows[0]),
                }
        """,
    )
    project.train(*with_validation_rows(project, 15), "--test", False, ranks=2)

    outputs = project.run().load("val_data")
    assert type(outputs) is dict
    assert outputs["twice"].tolist() == sorted([*range(15)] * 2)
    assert [row.tolist() for row in outputs["ragged"]] == [[float(r)] * (1 + r // 4 * 4 % 3) for r in range(15)]
    assert outputs["ragged"][0].dtype == torch.float32
    halves, (doubled, nothing) = outputs["pair"]
    assert (halves.dtype, halves.tolist(), nothing) == (torch.float32, [*range(15)], None)
    assert doubled.tolist() == [*range(0, 30, 2)]
    assert [row.tolist() for row in outputs["split"]] == [[row] * row for row in range(15)]
    assert outputs["first"].tolist() == outputs["loss"].tolist() == [0, 4, 8, 12]
    assert outputs["nested"]["numpy"].tolist() == [*range(15)]
    assert outputs["nested"]["tuples"] == [[row, "x"] for row in range(15)]
    assert project.run().result["val_loss"] == pytest.approx((4 * 4 + 8 * 4 + 12 * 3) / 15)


def test_sync_across_gpus_takes_uneven_lengths(project):
    project.write(
        "gather.py",
        """
        import torch, foldwise as fw
        from utils import sync_across_gpus
        with fw.clean_exit():
            cfg = fw.load_config()
            fw.init_device(cfg)
            rows = torch.full(([2, 0, 1][cfg.rank], 2), cfg.rank)
            print(sync_across_gpus(rows, cfg.world_size).tolist(), flush=True)
            print(sync_across_gpus(torch.tensor(cfg.rank)).tolist(), flush=True)
        """,
    )
    printed = project.spawn("gather.py", "-C", "cfg_toy", ranks=3).wait().stdout
    assert printed.count("[[0, 0], [0, 0], [2, 2]]") == printed.count("[0, 1, 2]") == 3


def test_evaluation_in_mid_epoch_gives_each_module_its_mode_back(project):
    project.append(
        "models/mdl_toy.py",
        """
        class Net(Net):
            def forward(self, batch):
                if self.training and self.cfg.curr_step == 0:
                    self.backbone[1].eval()
                return super().forward(batch)
        """,
    )
    project.train("-C", "cfg_toy", "--batchnorm", "--eval_steps", 2, "--epochs", 1, env=TRACE)
    run = project.run()
    assert [line["step"] for line in run.log if "val_score" in line] == [2, 4, 6, 7]
    assert run.weights()["backbone.1.num_batches_tracked"] == 0
    assert all(line["training"] for line in read_trace(project, "forward"))
    assert not any(line["training"] for line in read_trace(project, "val"))


def test_stages_run_when_they_are_due(project):
    flags = ["--epochs", 5, "--eval_epochs", 2, "--calc_metric_epochs", 4, "--train_val", "--eval_train_epochs", 3]
    project.train("-C", "cfg_toy", *flags, "--pre_train_val", "tr", "--keep_outputs", "preds", "--log_steps", 5)
    run = project.run()

    def epochs(key):
        return [line["epoch"] for line in run.log if key in line]

    assert (epochs("val_loss"), epochs("val_score"), epochs("tr_score")) == ([1, 3, 4], [3, 4], [2])
    assert [line["step"] for line in run.log if "lr" in line][:5] == [5, 7, 10, 14, 15]
    assert list(run.load("val_data")) == ["preds"]


@pytest.mark.parametrize("flags", [["--simple_eval"], ["--calc_metric", False], ["--monitor", "val_loss"]])
def test_the_validation_loss_can_pick_the_best(project, flags):
    project.write("metrics.py", "def calc_metric(cfg, *_):\n    return -cfg.curr_epoch")
    project.train("-C", "cfg_toy", "--metric", "None", "--epochs", 4, *flags)
    run = project.run()
    losses = run.logged("val_loss")
    assert run.result["best_epoch"] == losses.index(min(losses)) > 0
    assert (run.result["score"] is None) == ("--monitor" not in flags)
    assert run.file("val_data", ".pth").exists() == ("--simple_eval" not in flags)


def test_early_stopping_ends_all_ranks_together(project):
    project.write(
        "metrics/falling.py", "import torch\ndef calc_metric(cfg, *_):\n    return torch.tensor(-cfg.curr_epoch)"
    )
    project.train(
        "-C", "cfg_toy", "--metric", "falling", "--epochs", 9, "--early_stopping", 2, "--eval_ddp", False, ranks=2
    )
    assert (project.run().result["last_epoch"], project.run().result["score"]) == (2, -2)


def test_a_labelled_test_set_is_scored_and_named_losses_are_logged(project):
    project.append(
        "models/mdl_toy.py",
        """
        class Net(Net):
            def forward(self, batch):
                output = super().forward(batch)
                error = (output["preds"] - batch["y"]).abs()
                return output | {"l1_loss": error.mean(), "row_loss": error, "metrics": {"rows": len(error)}}
        """,
    )
    flags = with_validation_rows(project, 9)
    project.train(*flags, "--test_df", "val.csv", "--sample_submission", "None", "--extra_metrics", "mae")
    run = project.run()
    assert run.result["test"]["score"] == run.result["score"] == run.logged("test_score")[0]
    assert run.result["test"]["loss"] == run.result["val_loss"]
    assert run.result["metrics"]["mae"] == pytest.approx(run.result["metrics"]["l1_loss"], rel=1e-5)
    assert (len(run.logged("l1_loss")), run.logged("rows")) == (7, [4] * 7)
    assert run.logged("row_loss") == pytest.approx(run.logged("l1_loss"))
    pd.testing.assert_frame_equal(run.table("predictions_test"), run.table("predictions_val"))
