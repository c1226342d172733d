"""Streams: every item once, whatever each rank has, and an exact resume."""

import pytest

from harness import largest_difference
from reference import Reference, read_trace, traced_steps
from twins import EVERYTHING, assert_twins

TRACE = {"TOY_TRACE": "trace"}
STREAM = """
    import itertools, os
    Rows = CustomDataset

    class CustomDataset(torch.utils.data.IterableDataset):
        def __init__(self, df, cfg, aug=None, mode="train"):
            self.cfg, self.rows = cfg, Rows(df, cfg, aug, mode)
            cuts = [0, *(round(len(df) * float(share)) for share in os.environ.get("CUTS", "").split()), len(df)]
            self.mine = range(cuts[cfg.rank], cuts[cfg.rank + 1])
            self.df = df

        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            for index in self.mine[worker.id :: worker.num_workers] if worker else self.mine:
                yield self.rows[index]
"""
CONSTANT = ["-C", "cfg_toy", "--schedule", "constant"]


@pytest.fixture
def project(project):
    project.append("data/ds_toy.py", STREAM)
    return project


@pytest.mark.parametrize(("ranks", "cuts"), [(1, ""), (2, "0.2"), (2, "0"), (3, "0.7 0.7")])
def test_ranks_that_run_dry_drop_and_double_nothing(project, ranks, cuts):
    flags = ["--grad_accumulation", 2, "--awp", "--weighted", "--batch_size", 3]
    project.train(*CONSTANT, *flags, ranks=ranks, env=TRACE | {"CUTS": cuts})

    run, reference = project.run(), Reference(project, weighted=True)
    loaded = [line["id"] for line in read_trace(project, "load_train")]
    assert len(loaded) == 2 * len(set(loaded)) == run.result["samples"] == 56
    reference.train(traced_steps(project), awp=(1e-3, 1e-2, 0))
    assert largest_difference(run.weights(), reference.weights) < 1e-6
    ids = [f"r{row}" for row in range(0, 42, 3)]
    assert run.load("val_data")["ids"] == ids
    assert run.result["val_loss"] == pytest.approx(reference.loss(ids).item(), rel=1e-4)


def test_a_filler_leaves_batchnorm_untouched(project):
    project.train(*CONSTANT, "--batchnorm", "--epochs", 1, ranks=2, env={"CUTS": "0.29"})
    assert (project.run().result["steps"], project.run().weights()["backbone.1.num_batches_tracked"]) == (5, 2)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0)])
def test_a_stream_resumes_exactly(project, ranks, workers):
    flags = [*EVERYTHING, "--max_steps", 14, "--warmup", 0, "--warmup_ratio", 0.1, "--save_steps", 1]
    flags += ["--num_workers", workers, "--batchnorm", False]
    env = {"CUTS": "0.4" if ranks > 1 else ""}
    project.train(*flags, "--name", "twin", ranks=ranks, env=env)
    project.train(*flags, ranks=ranks, env=env | {"TOY_AT": "forward:40:kill"}, status="failure")
    assert "Replaying" in project.train(*flags, ranks=ranks, env=env).stdout
    assert_twins(project.run(), project.run("twin"))


def test_a_decaying_schedule_needs_a_length_or_max_steps(project):
    assert "cosine needs max_steps" in project.train("-C", "cfg_toy", status=2).stderr
    project.append("data/ds_toy.py", "CustomDataset.__len__ = lambda self: len(self.df)")
    assert project.train("-C", "cfg_toy", "--schedule", "linear").stderr == ""
    assert project.run().logged("lr") == pytest.approx([0.05 * (1 - step / 14) for step in range(14)])


def test_a_stream_that_does_not_split_itself_is_noticed(project):
    project.append(
        "data/ds_toy.py",
        "CustomDataset.__len__ = lambda self: 28\nCustomDataset.__iter__ = lambda self: iter(self.rows)",
    )
    assert "gave 56 items" in project.train(*CONSTANT, "--num_workers", 2, "--val", False, "--test", False).stderr


def test_an_endless_stream_needs_no_table(project):
    project.write(
        "data/ds_toy.py",
        """
        import itertools, torch
        class CustomDataset(torch.utils.data.IterableDataset):
            def __init__(self, df, cfg, aug=None, mode="train"):
                assert df is None
                self.mode = mode
            def __iter__(self):
                for _ in itertools.count() if self.mode == "train" else range(10):
                    x = torch.randn(3)
                    yield {"id": str(x), "mode": self.mode, "x": x, "y": x.sum()}
        """,
    )
    flags = ["--sample_data", "None", "--fold", "None", "--metric", "None", "--post_process_pipeline", "None"]
    project.train(
        "-C", "cfg_toy", *flags, "--max_steps", 30, "--eval_steps", 10, "--num_workers", 2, ranks=2, env=TRACE
    )
    losses = project.run(fold="holdout").logged("val_loss")
    assert len(losses) == 3
    assert losses[-1] < 0.3
    assert len({name for ids in traced_steps(project) for name in ids}) == 30 * 8


def test_an_empty_stream_is_an_error(project):
    project.append("data/ds_toy.py", "CustomDataset.__iter__ = lambda self: iter([])")
    assert "gave no items" in project.train(*CONSTANT, "--max_steps", 5, status=2).stderr
