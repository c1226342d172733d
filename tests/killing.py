"""Kill a run at random moments until it ends, and hold the end against an undisturbed twin's."""

import os
import signal
import time
from collections import Counter
from contextlib import suppress

from harness import wait_until
from reference import read_trace
from twins import EVERYTHING, assert_twins

FLAGS = [*EVERYTHING, "--save_steps", 2, "--eval_steps", 3, "--num_workers", 1, "--name", "exp"]
DOING = {"forward": "training", "load_train": "training", "val": "evaluating", "load_val": "evaluating"}


def start_traced(project, *flags, ranks, **env):
    project.write("trace", "")
    return project.start(*FLAGS, *flags, ranks=ranks, env={"TOY_TRACE": "trace"} | env)


def wait_for_a_batch(project, job):
    wait_until(lambda: (project / "trace").stat().st_size or job.processes[0].poll() is not None)


def run_twin(project, ranks):
    """Returns the seconds from the run's first batch to its end."""
    job = start_traced(project, "--name", f"twin{ranks}", ranks=ranks)
    wait_for_a_batch(project, job)
    began = time.monotonic()
    job.wait()
    return time.monotonic() - began


def kill_until_finished(project, store, ranks, seconds, rng, most):
    """Send at most `most` SIGKILLs, each to one rank. Returns what the run was doing at each. `store` may be None."""
    if store:
        from s3_server import on_disk

    run, kills = project.run("exp", seed=1), Counter()
    while True:
        # The first kill is sure to fall in mid-training, after a state was saved.
        held = {} if kills["kills"] else {"TOY_AT": f"forward:{rng.randrange(24, 60)}:wait"}
        job = start_traced(project, *(store.flags() if store else []), ranks=ranks, **held)
        if kills["kills"] >= most:
            break
        # Most of the others count from the first batch, or starting up would take nearly all of them.
        if held:
            wait_until(lambda: run.states)
        elif rng.random() < 0.2:
            wait_until(lambda job=job: "names no data" in job.output()[0])
        else:
            wait_for_a_batch(project, job)
        time.sleep(rng.uniform(0, seconds))
        victim = rng.randrange(ranks)
        pids = [line["pid"] for line in read_trace(project) if line["rank"] == victim and line["where"] == "forward"]
        if pids and job.processes[victim].poll() is None:
            with suppress(ProcessLookupError):
                os.kill(pids[0], signal.SIGKILL)
        else:
            job.processes[victim].kill()
        if job.wait(None).status == 0:
            break
        trace = read_trace(project)
        kills["states resumed"] += "Resuming seed" in job.output()[0]
        kills["kills"] += 1
        kills[DOING.get(trace[-1]["where"], "predicting or ending") if trace else "starting"] += 1
        kills["with a file half written"] += any(run.folder.glob(".*.partial"))
        if store:
            uploaded = set(store.names())
            kills["with an upload under way"] += any(name not in uploaded for name in on_disk(run.folder.parent))

    kills["states resumed"] += "Resuming seed" in job.wait().stdout
    assert_twins(run, project.run(f"twin{ranks}"))
    if store:
        assert {name for name, _ in store.contents().items() ^ on_disk(run.folder.parent).items()} == set()
    return kills
