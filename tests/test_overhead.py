"""What keeps a step cheap, counted and never timed."""

import json

import pytest

from foldwise.engine.data.fetch import _one_ahead
from harness import largest_difference

COUNTING = """
from collections import Counter
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

reads, WAITING = Counter(), {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

class Net(Net):
    def __init__(self, cfg):
        super().__init__(cfg)

        class Operators(TorchDispatchMode):  # item(), bool(), nonzero and all else whose result the host needs
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                reads[cfg.neptune_run.step] += bool(WAITING & set(operator.tags))
                return operator(*args, **kwargs or {})

        class Copies(TorchFunctionMode):  # on a CPU, these do not reach the dispatcher
            def __torch_function__(self, function, types, args=(), kwargs=None):
                reads[cfg.neptune_run.step] += function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)
                return function(*args, **kwargs or {})

        Operators().__enter__(), Copies().__enter__()

    def forward(self, batch):
        output = super().forward(batch)
        if self.cfg.curr_step == 8:
            output["loss"].item()
        if self.cfg.neptune_run.step == 7:
            print("reads", [reads[step] for step in range(2, 7)])
        return output
"""
EVERYTHING = ["--awp", "--ema_decay", 0.9, "--batchnorm", "--weighted", "--batch_size", 2, "--grad_accumulation", 2]


@pytest.mark.parametrize(
    ("flags", "passes"), [([], 1), (EVERYTHING, 4), ([*EVERYTHING, "--amp_dtype", "bf16", "--clip_mode", "value"], 4)]
)
def test_a_step_reads_from_the_device_once(project, flags, passes):
    """The model's own read in step 3 shows that the count sees one."""
    project.append("models/mdl_toy.py", COUNTING)
    outcome = project.train("-C", "cfg_toy", "--optimizer", "AdamW", "--clip_grad", 1, "--epochs", 1, *flags)
    line = next(line for line in outcome.stdout.splitlines() if line.startswith("reads"))
    assert json.loads(line.removeprefix("reads")) == [1, 1 + passes, 1, 1, 1]


def test_a_dataset_may_hand_over_a_whole_batch(project):
    project.train("-C", "cfg_toy", "--name", "items")
    project.append(
        "data/ds_toy.py",
        """
        class CustomDataset(CustomDataset):
            __getitem__ = None

            def __getitems__(self, rows):
                part = self.df.iloc[rows]
                batch = {"id": part["id"].tolist(), "mode": [self.mode], "x": part[["a", "b", "c"]].to_numpy("float32")}
                batch |= {name: part[name].to_numpy("float32") for name in ("w", "y") if name in part}
                return torch.utils.data.default_convert(batch)
        """,
    )
    project.train("-C", "cfg_toy", "--name", "batches")
    assert largest_difference(project.run("items").weights(), project.run("batches").weights()) == 0
    assert project.run("items").result["score"] == project.run("batches").result["score"]


def test_training_goes_on_while_a_state_and_the_best_checkpoint_are_written(project):
    project.append(
        "models/mdl_toy.py",
        """
        import threading
        from foldwise.engine.checkpoint import storage

        next_epoch, write = threading.Event(), storage.write_checksummed
        storage.write_checksummed = lambda *arguments: write(*arguments) if next_epoch.wait(60) else 1 / 0

        class Net(Net):
            def forward(self, batch):
                if self.cfg.curr_epoch:
                    next_epoch.set()
                return super().forward(batch)
        """,
    )
    project.write("metrics.py", "def calc_metric(cfg, *_):\n    return -cfg.curr_epoch")
    project.train("-C", "cfg_toy", "--metric", "None", "--schedule", "constant")
    assert project.run().load("checkpoint_best")["progress"]["best_step"] == 7


def test_what_is_made_one_ahead_still_fails_in_its_turn():
    made = []

    def items():
        for number in range(3):
            made.append(number)
            yield number
        raise OSError

    ahead = _one_ahead(items())
    assert [(next(ahead), len(made)) for _ in range(3)] == [(0, 2), (1, 3), (2, 3)]
    with pytest.raises(OSError):
        next(ahead)
