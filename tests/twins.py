"""What it means for a disturbed run to end as its undisturbed twin did."""

from harness import largest_difference

# The toy run with all that has a state, or draws at random.
EVERYTHING = [
    *("-C", "cfg_toy", "--epochs", 3, "--optimizer", "AdamW", "--lr", 0.02, "--warmup", 0.5, "--clip_grad", 1),
    *("--noise", 0.3, "--dropout", 0.2, "--batchnorm", "--awp", "--ema_decay", 0.7, "--amp_dtype", "fp16"),
]


def without_times(log):
    lines = ({key: value for key, value in line.items() if not key.startswith("time/")} for line in log)
    return [line for line in lines if line.keys() != {"step"}]


def assert_twins(run, twin, same_code=True):
    for which in ("last", "best"):
        assert largest_difference(run.weights(which), twin.weights(which)) == 0
    for stem in ("predictions_val", "predictions_test", "submission"):
        assert run.file(stem, ".csv").read_bytes() == twin.file(stem, ".csv").read_bytes()
    for key in ("score", "val_loss", "steps", "skipped_steps", "best_epoch"):
        assert run.result[key] == twin.result[key]
    if same_code:
        assert run.result["fingerprint"] == twin.result["fingerprint"]
    assert without_times(run.log) == without_times(twin.log)
    steps = [line["step"] for line in run.log]
    assert steps == sorted(set(steps))
