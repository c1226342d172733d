"""train.py with a bucket, as real processes against a real server."""

import json
import shutil
import signal

import pytest

from foldwise.store.run_folder import state_step
from harness import largest_difference, wait_until
from s3_server import ACCESS_KEY, SECRET_KEY, line_fixture, on_disk, s3_client, store_fixture  # noqa: F401

pytestmark = pytest.mark.slow

TOY = [
    "-C",
    "cfg_toy",
    "--name",
    "exp",
    "--noise",
    "0.1",
    "--dropout",
    "0.2",
    "--ema_decay",
    "0.9",
    "--save_steps",
    "2",
]
WAIT_AT_STEP_11 = {"TOY_AT": "forward:40:wait"}


def steps_in(store):
    return [state_step(name.rpartition("/")[2]) for name in store.names()]


def start_and_hold(project, store, *flags):
    """Start a run that waits in its second epoch, and return once the state of step 10 is in the bucket."""
    job = project.start(*TOY, *flags, env=WAIT_AT_STEP_11)
    wait_until(lambda: 10 in steps_in(store) or job.processes[0].poll() is not None)
    assert job.processes[0].poll() is None, job.output()
    return job


def test_a_run_is_uploaded_as_it_trains_with_the_result_last_and_no_secret(project, store, line):
    options = store.options(s3_endpoint_url=line.endpoint)
    project.append("configs/cfg_toy.py", "".join(f"cfg.{key} = {value!r}\n" for key, value in options.items()))
    job = start_and_hold(project, store)
    midway = store.contents()
    assert "fold0/checkpoint_best_seed1.pth" in midway and "fold0/result_seed1.json" not in midway
    project.write("go", "")
    said = job.wait().text

    assert store.contents() == on_disk(project / "output/exp")
    assert store.contents(replaced=True) == {}
    assert line.written[-1].endswith("/fold0/result_seed1.json") and line.written.count(line.written[-1]) == 1
    assert any(name.endswith("cfg_toy.py") for name in midway)
    for content in (*midway.values(), *store.contents().values(), said.encode()):
        assert SECRET_KEY.encode() not in content and ACCESS_KEY.encode() not in content


@pytest.mark.parametrize(("seed", "ending"), [(-1, signal.SIGKILL), (1, signal.SIGTERM)])
def test_an_empty_disk_resumes_from_the_bucket_bit_for_bit(project, store, seed, ending):
    flags = [*store.flags(), "--seed", seed]
    job = start_and_hold(project, store, *flags)
    job.signal(ending)
    if ending == signal.SIGTERM:  # it finishes step 11, and uploads that state
        project.write("go", "")
    job.wait("failure")
    seed = project.run("exp").seed
    shutil.rmtree(project / "output")

    project.train(*TOY, *flags, env={"TOY_TRACE": "trace"})
    trace = [json.loads(line) for line in (project / "trace").read_text().splitlines()]
    assert next(line["seen"] for line in trace if line["where"] == "forward") == (
        44 if ending == signal.SIGTERM else 40
    )
    assert store.contents() == on_disk(project / "output/exp")

    project.train(*TOY, "--seed", seed, "--name", "twin")
    resumed, twin = project.run("exp", seed=seed), project.run("twin")
    for which in ("last", "best"):
        assert largest_difference(resumed.weights(which), twin.weights(which)) == 0
    assert resumed.table("submission").equals(twin.table("submission"))
    assert [line["step"] for line in resumed.log] == [line["step"] for line in twin.log]


def test_uploads_and_their_retries_in_mid_training_change_no_draw(project, store, line):
    """The model draws from Python's generator right after a call that meets an outage, or succeeds."""
    project.append(
        "models/mdl_toy.py",
        """
        import random
        import foldwise

        class Net(Net):
            def __init__(self, cfg):
                super().__init__(cfg)
                self.upload, self.calls = lambda: foldwise.upload_s3(cfg), 0

            def forward(self, batch):
                outputs = super().forward(batch)
                if not self.training:
                    return outputs
                self.calls += 1
                if self.calls in (2, 12):
                    self.upload()
                return outputs | {"loss": outputs["loss"] * random.random()}
        """,
    )
    job = start_and_hold(project, store, *store.flags(s3_endpoint_url=line.endpoint, s3_retry_seconds=3))
    line.state = "down"
    project.write("go", "")
    assert "To complete it, run this" in job.wait(3).stderr  # the words of upload_s3
    project.train(*TOY, "--name", "twin")
    assert largest_difference(project.run("exp").weights(), project.run("twin").weights()) == 0


def test_a_wrong_bucket_is_told_before_training(project, store):
    told = project.train(*TOY, *store.flags(s3_bucket_name="no-such-bucket"), status=2)
    assert "the bucket does not exist" in told.stderr and "Traceback" not in told.stderr
    assert not (project / "output/exp").exists()


@pytest.mark.parametrize("seed", [1, -1])
def test_an_outage_exits_3_and_the_same_command_completes_the_upload(project, store, line, seed):
    flags = [*store.flags(s3_endpoint_url=line.endpoint), "--seed", seed]
    job = start_and_hold(project, store, *flags, "--s3_retry_seconds", "5")
    line.state = "down"
    project.write("go", "")
    assert "foldwise push" in job.wait(3).stderr
    finished = on_disk(project / "output/exp")
    assert project.run("exp").result["steps"] == 14
    assert not any("result" in name for name in store.names())

    line.state = "up"
    project.train(*TOY, *flags)
    assert store.contents() == finished == on_disk(project / "output/exp")


def test_on_an_empty_disk_a_finished_run_predicts_again_or_is_replaced_and_nothing_is_lost(project, store):
    project.train(*TOY, *store.flags())
    for change, trains in ((["--metric", "mae"], False), (["--lr", "0.01"], True)):
        before = set(store.contents().values())
        shutil.rmtree(project / "output")
        project.write("trace", "")
        project.train(*TOY, *store.flags(), *change, env={"TOY_TRACE": "trace"})
        assert ('"forward"' in (project / "trace").read_text()) == trains
        assert store.contents() == on_disk(project / "output/exp")
        assert before <= {*store.contents().values(), *store.contents(replaced=True).values()}
