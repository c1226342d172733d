"""Nothing is silent: bad steps, bad rows, unused parameters, and memory."""

import pytest

from harness import largest_difference
from reference import Reference, traced_steps

TOY = ["-C", "cfg_toy"]
TRACE = {"TOY_TRACE": "trace"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_nan_batch_is_skipped_by_all_ranks_and_the_schedule_waits(project, ranks):
    flags = ["--nan_ids", "r1", "--global_batch_size", 8, "--schedule", "linear", "--awp", "--adv_eps", 0.01]
    assert "2 non-finite step(s) were skipped" in project.train(*TOY, *flags, ranks=ranks, env=TRACE).stderr
    run, reference = project.run(), Reference(project)
    good = [ids for ids in traced_steps(project) if "r1" not in ids]
    reference.train(good, rates=[0.05 * (1 - step / 8) for step in range(6)], awp=(1e-3, 0.01, 0))
    assert largest_difference(run.weights(), reference.weights) < 1e-6
    assert (run.result["steps"], run.result["skipped_steps"], run.logged("skipped")) == (6, 2, [True, True])


@pytest.mark.parametrize(
    "poison",
    ['output["loss"] + float("inf")', 'output["loss"] + (0 * self.head.bias).sqrt().sum()'],
    ids=["only the loss", "only the gradient"],
)
def test_a_bad_step_leaves_weights_optimizer_ema_and_batchnorm_as_they_were(project, poison):
    project.append(
        "models/mdl_toy.py",
        f"""
        class Net(Net):
            def forward(self, batch):
                output = super().forward(batch)
                if self.training and self.cfg.curr_step >= 8 and self.cfg.rank == 1:
                    output["loss"] = {poison}
                return output
        """,
    )
    flags = [*TOY, "--batchnorm", "--ema_decay", 0.5, "--optimizer", "Adam", "--schedule", "constant"]
    flags += ["--batch_size", 2]
    project.train(*flags, "--name", "short", "--max_steps", 2, ranks=2)
    project.train(*flags, "--max_steps", 5, ranks=2)
    short, long = (project.run(name).load("checkpoint_last") for name in ("short", "cfg_toy"))
    for part in ("model", "raw_model"):
        assert largest_difference(short[part], long[part]) == 0
    assert largest_difference(short["optimizer"]["state"][0], long["optimizer"]["state"][0]) == 0
    assert long["scheduler"]["last_epoch"] == project.run().result["steps"] == 2


def test_too_many_bad_steps_in_a_row_stop_the_run(project):
    every_row = ",".join(f"r{row}" for row in range(42))
    outcome = project.train(
        *TOY, "--nan_ids", every_row, "--max_bad_steps", 4, "--amp_dtype", "fp16", ranks=2, status=1
    )
    assert outcome.stderr.count("4 steps in a row") == 1
    assert not project.run().file("result", ".json").exists()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("error", "status"), [("OSError", 1), ("StopIteration", 1), ("foldwise.UsageError", 2)])
def test_a_loader_error_stops_the_run_and_names_the_row(project, workers, error, status):
    project.append(
        "data/ds_toy.py",
        f"""
        import foldwise
        class CustomDataset(CustomDataset):
            def __getitem__(self, index):
                if self.rows[index]["id"] == "r7":
                    raise {error}("a bad file")
                return super().__getitem__(index)
        """,
    )
    outcome = project.train(*TOY, "--num_workers", workers, status=status)
    assert "a bad file" in outcome.stderr
    assert "While loading row 4 (id r7) of the train dataset" in outcome.stderr
    assert ("Traceback" in outcome.stderr) == (status == 1)


def test_parameters_without_a_gradient_are_named_with_the_option_that_allows_them(project):
    project.append(
        "models/mdl_toy.py",
        """
        class Net(Net):
            def __init__(self, cfg):
                super().__init__(cfg)
                self.idle = nn.Linear(1, 1)
        """,
    )
    for told in (project.train(*TOY, "--name", "one"), project.train(*TOY, "--awp", ranks=2, status=2)):
        assert "no gradient: idle.weight, idle.bias. Freeze them, or set find_unused_parameters" in told.stderr
    assert project.train(*TOY, "--awp", "--find_unused_parameters", "--grad_accumulation", 2, ranks=2).stderr == ""


def test_a_last_batch_of_one_works_and_batchnorm_names_drop_last(project):
    flags = [*TOY, "--batch_size", 9, "--drop_last", False]
    project.train(*flags)
    assert project.run().result["samples"] == 56
    assert "Set drop_last to True" in project.train(*flags, "--batchnorm", status=1).stderr


def test_out_of_memory_names_the_options_that_help(project):
    project.append("models/mdl_toy.py", "Net.forward = lambda self, batch: torch.empty(2**58)")
    assert "Lower batch_size and raise grad_accumulation" in project.train(*TOY, status=1).stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--group_by_length"], "needs dataset.lengths"),
        (["--awp", "--adv_param", "kernel"], "no parameter has adv_param"),
        (["--optim_betas", "0.9,0.9"], "takes no optim_betas"),
        (["--global_batch_size", 6], "no multiple of"),
        (["--fold", "None", "--early_stopping", 2], "need rows to validate on"),
        (["--monitor", "val_rmsee"], "Did you mean val_rmse?"),
        (["--keep_outputs", "pred"], "keep_outputs names pred"),
    ],
)
def test_an_option_that_cannot_work_is_refused(project, flags, words):
    assert words in project.train(*TOY, *flags, status=2).stderr
