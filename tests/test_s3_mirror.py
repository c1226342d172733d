"""The mirror of a run, against a real server. Runs are made of small stand-in files."""

import hashlib
import json
import os
import random
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from foldwise.cli import main
from foldwise.core.errors import FoldwiseError, UploadIncomplete, UsageError
from foldwise.core.files import write_text
from foldwise.store.run_folder import RunFolder
from foldwise.sync.s3 import Mirror, bucket, upload_s3
from harness import wait_until
from s3_server import (  # noqa: F401
    BUCKET,
    REAL_ENDPOINT,
    SECRET_KEY,
    end_run,
    line_fixture,
    on_disk,
    s3_client,
    start_run,
    store_fixture,
    train_to,
)

WRITES = ("PutObject", "CopyObject", "DeleteObject", "CompleteMultipartUpload")


def sync(store, run, after_each_write=None, **options):
    mirror = Mirror(store.cfg(**options), run.path)
    for operation in WRITES if after_each_write else ():
        mirror.bucket.client.meta.events.register(f"after-call.s3.{operation}", lambda **_: after_each_write())
    mirror.follow(run)
    mirror.finish()


def history_of_sync(store, run):
    """What the bucket held after each write: all that a kill could have left."""
    history = []
    sync(store, run, lambda: history.append(store.contents()))
    return history


def fetch(store, root, seed=7):
    run = RunFolder(root / "fold0", seed)
    return Mirror(store.cfg(), run.path).fetch(run)


def kept(contents):
    """What lies under replaced/, as pairs of a name within the run and its bytes."""
    return {(f"fold0/{name.split('/', 3)[3]}", content) for name, content in contents.items()}


def predict_again(run):
    run.move_aside([run.result, run.submission])


def assert_resumable(held):
    manifest = json.loads(held["fold0/run_seed7.json"])
    steps = [int(content.split()[-1]) for name, content in held.items() if "resume_seed7" in name]
    if steps:
        last_line = json.loads(held["fold0/log_seed7.jsonl"].splitlines()[-1])
        best_of, best_step = held["fold0/checkpoint_best_seed7.pth"].decode().split()
        assert min(last_line["step"], int(best_step)) >= max(steps)
        assert last_line["id"] == best_of == manifest["id"]
    return max(steps, default=None)


def test_the_bucket_follows_the_run(store, tmp_path):
    run = start_run(tmp_path)
    mirror = Mirror(store.cfg(), run.path)
    mirror.follow(run)
    write_text(run.checkpoint("step1"), "kept for a while")
    for step in (1, 2, 3):
        train_to(run, step)
        mirror.poke()
        wait_until(lambda: store.names() == sorted(on_disk(tmp_path)))
        run.checkpoint("step1").unlink(missing_ok=True)
    end_run(run)
    mirror.finish()
    assert store.contents() == on_disk(tmp_path)
    assert "s3-mirror" not in [thread.name for thread in threading.enumerate()]
    assert [(found.manifest, found.finished) for found in mirror.runs()] == [(run.read_manifest(), True)]


def test_after_every_write_the_bucket_can_be_resumed_from(store, tmp_path):
    run = train_to(start_run(tmp_path), 9)
    for held in history_of_sync(store, run):
        assert_resumable(held)
    train_to(train_to(run, 10), 11)
    assert all(assert_resumable(held) for held in history_of_sync(store, run))
    end_run(train_to(run, 12))
    history = history_of_sync(store, run)
    for held in history:
        if "fold0/result_seed7.json" in held:
            assert held.items() >= on_disk(tmp_path).items()
        else:
            assert assert_resumable(held) == 11
    assert history[-1] == on_disk(tmp_path)


def test_a_state_arrives_though_training_outruns_the_upload(store, tmp_path):
    run, steps = train_to(start_run(tmp_path), 1), iter(range(2, 1000))
    newest = []

    def train_on():
        newest.append(assert_resumable(store.contents()))
        train_to(train_to(run, next(steps)), next(steps))

    sync(store, run, train_on)
    assert newest[-1] is not None


def test_a_run_that_went_back_a_state_takes_the_later_one_out_of_the_way(store, tmp_path):
    sync(store, train_to(train_to(start_run(tmp_path / "a"), 1), 2))
    history = history_of_sync(store, train_to(start_run(tmp_path / "b"), 1))
    assert [assert_resumable(held) for held in history][-1] == 1
    assert list(store.contents(replaced=True).values()) == [b"state of one at 2"]


def test_nothing_is_sent_or_hashed_twice(store, tmp_path, monkeypatch):
    run = end_run(train_to(start_run(tmp_path), 1))
    for file in run.files():
        os.utime(file, (1e9, 1e9))
    sync(store, run)
    mirror, asked, hashed = Mirror(store.cfg(), run.path), [], []
    mirror.bucket.client.meta.events.register("before-call.s3", lambda model, **_: asked.append(model.name))
    monkeypatch.setattr("foldwise.sync.s3.snapshot.Snapshot.sha256.func", hashed.append)
    mirror.follow(run)
    mirror.finish()
    assert asked and not set(asked) & set(WRITES) and not hashed


def test_a_multipart_file_makes_the_round_trip_and_can_be_moved_aside(store, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "COPY_PART_SIZE", 8 << 20)
    run, weights = start_run(tmp_path / "a"), random.Random(0).randbytes(bucket.PART_SIZE + 12345)
    run.checkpoint("last").write_bytes(weights)
    sync(store, run)
    head = store.client.head_object(Bucket=BUCKET, Key=f"{store.root}fold0/checkpoint_last_seed7.pth")
    assert head["ETag"].strip('"').endswith("-2")
    assert list(head["Metadata"].values()) == [hashlib.sha256(weights).hexdigest()]
    assert fetch(store, tmp_path / "b")
    assert on_disk(tmp_path / "b") == on_disk(tmp_path / "a")

    sync(store, start_run(tmp_path / "c", "two"))
    assert kept(store.contents(replaced=True)) == set(on_disk(tmp_path / "a").items())
    copy = next(name for name in store.names() if "checkpoint_last" in name)
    assert store.client.head_object(Bucket=BUCKET, Key=store.root + copy)["Metadata"] == head["Metadata"]


def test_a_file_rewritten_during_its_upload_never_arrives_mixed(store, tmp_path):
    run = start_run(tmp_path)
    file, size = run.file("features", ".npy"), bucket.PART_SIZE + 1
    file.write_bytes(b"a" * size)
    mirror, completed = Mirror(store.cfg(), run.path), []

    def rewrite(**_):
        if file.read_bytes()[0] == ord("a"):
            file.write_bytes(b"b" * size)

    events = mirror.bucket.client.meta.events
    events.register("after-call.s3.CreateMultipartUpload", rewrite)
    events.register("after-call.s3.CompleteMultipartUpload", lambda **_: completed.append(1))
    mirror.follow(run)
    mirror.finish()
    assert len(completed) == 1 and store.contents() == on_disk(tmp_path)


def test_another_run_under_the_seed_is_moved_aside_whole(store, tmp_path):
    sync(store, end_run(train_to(start_run(tmp_path / "a"), 5)))
    sync(store, neighbour := start_run(tmp_path / "b", "neighbour", seed=77))
    train_to(run := start_run(tmp_path / "b", "two"), 1)
    earlier = on_disk(tmp_path / "a")

    def nothing_is_lost_or_mixed():
        held = store.contents()
        assert set(earlier.items()) <= set(held.items()) | kept(store.contents(replaced=True))
        if "fold0/run_seed7.json" in held and "fold0/result_seed7.json" in held:
            assert held.items() >= earlier.items()

    sync(store, run, nothing_is_lost_or_mixed)
    assert store.contents() == on_disk(tmp_path / "b")
    assert [each["id"] for each in Mirror(store.cfg(), neighbour.path).manifests()] == ["two", "neighbour"]


@pytest.mark.parametrize("seen_while_predicting", [True, False])
def test_predicting_again_keeps_the_earlier_outputs(store, tmp_path, seen_while_predicting):
    run = end_run(train_to(start_run(tmp_path), 5), score=0.1)
    sync(store, run)
    first = on_disk(tmp_path)
    predict_again(run)
    history = history_of_sync(store, run) if seen_while_predicting else []
    assert not history or "fold0/result_seed7.json" not in history[-1]
    history += history_of_sync(store, end_run(run, score=0.9))
    for held in history:
        if "fold0/result_seed7.json" in held:
            assert (
                str(json.loads(held["fold0/result_seed7.json"])["score"]).encode() in held["fold0/submission_seed7.csv"]
            )
        else:
            assert "trained" in json.loads(held["fold0/run_seed7.json"])
    assert store.contents() == on_disk(tmp_path)
    assert kept(store.contents(replaced=True)) == {item for item in first.items() if "checkpoint" not in item[0]}


def test_a_manifest_says_trained_only_once_the_weights_are_there(store, tmp_path):
    predict_again(run := end_run(train_to(start_run(tmp_path), 5)))
    history = history_of_sync(store, run)
    for held in history:
        assert "trained" not in json.loads(held["fold0/run_seed7.json"]) or "fold0/checkpoint_last_seed7.pth" in held
    assert history[-1] == on_disk(tmp_path)


def test_a_finished_run_outlives_deletions_and_edits_on_disk(store, tmp_path):
    sync(store, run := end_run(train_to(start_run(tmp_path), 5)))
    whole = on_disk(tmp_path)
    run.checkpoint("last").unlink()
    run.submission.write_text("edited")
    sync(store, run)
    assert store.contents() == {**whole, "fold0/submission_seed7.csv": b"edited"}
    assert list(store.contents(replaced=True).values()) == [whole["fold0/submission_seed7.csv"]]


def make(root, stage):
    """The run `one` at some stage of its life, or another run."""
    if stage == "nothing":
        return None
    run = train_to(start_run(root, "two" if stage == "another" else "one"), 9)
    if stage in ("step 10", "finished", "predicting"):
        train_to(run, 10)
    if stage in ("finished", "predicting"):
        end_run(run)
    if stage == "predicting":
        predict_again(run)
    if stage == "damaged":
        run.states()[0].write_text("state of one at X")
    return run


@pytest.mark.parametrize(
    ("there", "behind"),
    [
        ("nothing", []),
        ("step 9", ["nothing", "damaged"]),
        ("step 10", ["nothing", "damaged", "step 9"]),
        ("predicting", ["nothing", "damaged", "step 9", "step 10"]),
        ("finished", ["nothing", "damaged", "step 9", "step 10"]),
    ],
)
def test_fetch_downloads_only_when_the_disk_is_behind(store, tmp_path, there, behind):
    if source := make(tmp_path / "source", there):
        sync(store, source)
    for here in ("nothing", "damaged", "step 9", "step 10", "predicting", "finished", "another"):
        make(tmp_path / here, here)
        before = on_disk(tmp_path / here)
        assert fetch(store, tmp_path / here) == (here in behind), here
        assert on_disk(tmp_path / here) == (store.contents() if here in behind else before), here


@pytest.mark.parametrize(("here", "there"), [("nothing", "finished"), ("step 9", "step 10"), ("step 9", "finished")])
def test_a_fetch_that_dies_at_any_rename_is_completed_by_the_next(store, tmp_path, monkeypatch, here, there):
    sync(store, make(tmp_path / "source", there))
    whole, left = store.contents(), 0

    def dying(rename):
        def renamed(source, target):
            nonlocal left
            if ".download" not in str(target) and (left := left - 1) == -1:
                raise KeyboardInterrupt
            return rename(source, target)

        return renamed

    monkeypatch.setattr(Path, "rename", dying(Path.rename))
    monkeypatch.setattr(Path, "replace", dying(Path.replace))
    for renames in range(100):
        root, left = tmp_path / str(renames), -1
        make(root, here)
        left = renames
        try:
            fetch(store, root)
            break
        except KeyboardInterrupt:
            found = on_disk(root)
        assert "fold0/result_seed7.json" not in found
        if b"trained" in found.get("fold0/run_seed7.json", b""):  # only the result is missing: it predicts again
            assert found == {name: content for name, content in whole.items() if "result" not in name}
        else:
            assert fetch(store, root) and on_disk(root) == whole
    assert renames > 3


def test_a_damaged_object_never_reaches_the_disk(store, tmp_path, capsys):
    sync(store, make(tmp_path / "source", "step 10"))
    store.put("fold0/resume_seed7/step10_abc10.pth", b"flipped", sha256="0" * 64)
    assert fetch(store, tmp_path / "a")
    assert [state.name for state in RunFolder(tmp_path / "a/fold0", 7).states()] == ["step9_abc9.pth"]
    assert "step10_abc10.pth is damaged" in capsys.readouterr().err

    store.put("fold0/log_seed7.jsonl", b"flipped", sha256="0" * 64)
    with pytest.raises(FoldwiseError, match=r"log_seed7\.jsonl is damaged"):
        fetch(store, tmp_path / "b")
    assert on_disk(tmp_path / "b") == {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"s3_bucket_name": "no-such-bucket"}, "does not exist"),
        ({"s3_bucket_name": f"s3://{BUCKET}"}, "bare name"),
        ({"s3_secret_key": ""}, "both s3_access_key and s3_secret_key"),
        ({"s3_access_key": None, "s3_secret_key": None}, "no key was found"),
        ({"s3_endpoint_url": "127.0.0.1"}, "no URL"),
    ],
)
def test_a_mistake_is_told_at_once(store, tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        Mirror(store.cfg(**options), tmp_path / "fold0")
    assert [each["Name"] for each in store.client.list_buckets()["Buckets"]] == [BUCKET]


@pytest.mark.skipif(not REAL_ENDPOINT, reason="moto accepts any key")
@pytest.mark.parametrize("key", ["s3_access_key", "s3_secret_key"])
def test_a_wrong_key_is_told_at_once(store, tmp_path, key):
    with pytest.raises(UsageError, match="the key was refused") as told:
        Mirror(store.cfg(**{key: "mistyped-key"}), tmp_path / "fold0")
    assert "mistyped-key" not in str(told.value)


def test_a_dead_endpoint_is_told_at_once(store, line, tmp_path, monkeypatch):
    monkeypatch.setattr("foldwise.sync.s3.patience.CHECK_SECONDS", 0)
    line.state = "down"
    with pytest.raises(UsageError, match="Cannot reach"):
        Mirror(store.cfg(s3_endpoint_url=line.endpoint), tmp_path / "fold0")


def test_an_outage_warns_once_and_leaves_the_global_generator_alone(store, line, tmp_path, capsys):
    run = train_to(start_run(tmp_path), 1)
    mirror = Mirror(store.cfg(s3_endpoint_url=line.endpoint), run.path)
    line.state, generator = "down", random.getstate()
    mirror.follow(run)
    wait_until(lambda: line.lost > 6)
    assert random.getstate() == generator
    line.state = "up"
    wait_until(lambda: store.names() == sorted(on_disk(tmp_path)))
    mirror.finish()
    assert capsys.readouterr().err.count("warning:") == 1


@pytest.mark.parametrize("state", ["down", "silent"])
def test_an_outage_to_the_end_gives_the_command_that_completes_the_upload(store, line, tmp_path, monkeypatch, state):
    root = tmp_path / "my runs; $HOME"
    run = end_run(train_to(start_run(root), 1))
    mirror = Mirror(store.cfg(s3_endpoint_url=line.endpoint), run.path)
    line.state = state
    mirror.follow(run)
    with pytest.raises(UploadIncomplete) as told:
        mirror.finish(patience=0)
    assert SECRET_KEY not in str(told.value) and store.names() == []

    line.state = "up"
    line.hang_up()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", store.cfg().s3_access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    assert main(shlex.split(str(told.value).splitlines()[-1])[1:]) == 0
    assert store.contents() == on_disk(root)


def test_upload_s3_takes_the_users_files_along_while_a_mirror_follows(store, tmp_path):
    run = train_to(start_run(tmp_path), 1)
    start_run(tmp_path, "neighbour", seed=8)
    write_text(run.path / "plots" / "roc.png", "a plot")
    write_text(run.path / ".env", "hidden")
    upload_s3(store.cfg(run_dir=run.path, seed=7, rank=1))
    upload_s3(store.cfg(run_dir=run.path, seed=7, rank=0, s3_bucket_name=""))
    assert store.names() == []

    mirror = Mirror(store.cfg(), run.path)
    mirror.follow(run)
    upload_s3(store.cfg(run_dir=str(run.path), seed=7, rank=0))
    expected = {name: content for name, content in on_disk(tmp_path).items() if "seed8" not in name}
    assert store.contents() == expected
    mirror.finish()
    assert store.contents() == expected


def test_upload_s3_never_stops_training(store, line, tmp_path, capsys):
    run, line.state = train_to(start_run(tmp_path), 1), "down"
    cfg = store.cfg(run_dir=run.path, seed=7, rank=0, s3_endpoint_url=line.endpoint, s3_retry_seconds=0)
    upload_s3(cfg)
    assert "foldwise push" in capsys.readouterr().err
    end_run(run)
    with pytest.raises(UploadIncomplete):
        upload_s3(cfg)


def test_boto3_is_imported_only_for_a_bucket():
    code = "import sys, foldwise.sync.s3 as s3; s3.upload_s3(None); print({'botocore', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
