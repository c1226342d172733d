"""What a command means, given what its fold's folder holds: train, resume, predict again, or nothing."""

import os
import secrets
import shutil
import time
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from filelock import BaseFileLock

from foldwise.config.loading import for_fold
from foldwise.config.options import Config
from foldwise.core.console import say, warn
from foldwise.core.errors import UsageError, first_few
from foldwise.core.files import FORMAT, read_json
from foldwise.store.identity import WINDOW, Fingerprint, absolute_paths, differences, score_decides_weights
from foldwise.store.run_folder import RunFolder, fold_name, seed_of

if TYPE_CHECKING:
    from foldwise.sync.s3 import Mirror

Manifest = dict[str, Any]


@dataclass
class Claim:
    run: RunFolder
    action: Literal["train", "resume", "predict", "nothing"]
    manifest: Manifest
    weights: Path | None = None  # to predict with; None leaves that to pretrained_weights
    aside: Path | None = None  # where the earlier files went

    def give_up(self) -> None:
        """Take back a start that came to nothing, so that a typo does not leave a good run moved aside."""
        for entry in self.run.entries():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if self.aside:
            for entry in reversed(RunFolder(self.aside, self.run.seed).entries()):
                entry.rename(self.run.path / entry.name)
            self.aside.rmdir()
            say("The earlier files are back in their place.")


def fold_folder(cfg: Config) -> Path:
    return Path(str(cfg.output_dir)) / fold_name(cfg.fold)


def claim_run(cfg: Config, mirror: "Mirror | None") -> tuple[Claim, BaseFileLock]:
    """Pick the seed, lock its run, and decide what is to be done."""
    now = Fingerprint.of(cfg)
    if cfg.resume_from and not os.path.exists(cfg.resume_from) and not fold_folder(cfg).exists():
        raise UsageError(f"resume_from is {cfg.resume_from}, which does not exist.")
    try:
        run, lock = _lock_a_seed(cfg, now, mirror)
    except OSError as error:
        raise UsageError(f"Cannot write in output_dir {cfg.output_dir}: {error.strerror}.") from None
    if mirror:
        mirror.fetch(run)
    old = run.read_manifest()
    if run.finished:
        read_json(run.result)  # refuses a newer format
    return (_for_training if cfg.train else _for_predicting)(cfg, now, run, old), lock


def _lock_a_seed(cfg: Config, now: Fingerprint, mirror: "Mirror | None") -> tuple[RunFolder, BaseFileLock]:
    folder = fold_folder(cfg)
    if cfg.seed >= 0:
        run = RunFolder(folder, cfg.seed)
        if lock := run.try_lock(wait=1):  # a killed run's loader workers hold it for a moment longer
            return run, lock
        raise UsageError(f"Another process is running seed {cfg.seed} in {folder}. Wait, or use another seed.")
    seeds = _seeds_to_go_on_with(cfg, now, folder, mirror)
    if cfg.resume_from:
        seeds += [seed for name in Path(cfg.resume_from).parts[-2:] if (seed := seed_of(name)) is not None]
    while True:
        drawn = not seeds
        run = RunFolder(folder, secrets.randbelow(1_000_000) if drawn else seeds.pop(0))
        if not (drawn and run.entries()) and (lock := run.try_lock(wait=0 if drawn else 1)):
            return run, lock


def _seeds_to_go_on_with(cfg: Config, now: Fingerprint, folder: Path, mirror: "Mirror | None") -> list[int]:
    """For a command with no seed: the runs that it is a repeat of, the best match first."""
    if cfg.train and cfg.resume == "never":
        return []
    remote = {old["seed"]: old for old in mirror.manifests()} if mirror else {}
    local = {run.seed: run.read_manifest() | {"finished": run.finished} for run in RunFolder.all_in(folder)}
    runs = sorted((remote | local).values(), key=lambda old: (bool(_differences(cfg, now, old)), -old["started"]))
    if not cfg.train:
        trained = [old for old in runs if _has_weights_for(cfg, now, RunFolder(folder, old["seed"]), old)]
        return [old["seed"] for old in trained or (old for old in runs if _is_fine_tuning(cfg, now, old))]

    def repeats(old: Manifest) -> bool:
        changed = _differences(cfg, now, old)
        return not changed or cfg.resume == "always" or _needs_other_accumulation(cfg, old, changed)

    def upload_is_incomplete(old: Manifest) -> bool:
        return bool(mirror) and old["bucket"] == cfg.s3_bucket_name and not remote.get(old["seed"], {}).get("finished")

    runs = [old for old in runs if old["seed_drawn"] and not old["inference_only"]]
    finished = [old for old in runs if old["finished"] and not _differences(cfg, now, old)]
    unfinished = [old for old in runs if not old["finished"]]
    seeds = [
        *(old["seed"] for old in unfinished if repeats(old)),
        *(old["seed"] for old in finished if upload_is_incomplete(old)),
        *(old["seed"] for old in finished[:1] if _differences_after_training(now, old)),
    ]
    for old in unfinished[:1] if not seeds else []:
        say(
            f"Seed {old['seed']} is unfinished, and stays as it is: {first_few(_differences(cfg, now, old).values())}. "
            f"To go on with it, give --seed {old['seed']} --resume always."
        )
    return seeds


def _differences(cfg: Config, now: Fingerprint, old: Manifest) -> dict[str, str]:
    """What differs in all that decides the weights."""
    then = Fingerprint(**old["parts"])
    found = differences(then.weights | then.this_fold, now.weights | now.this_fold)
    if score_decides_weights(cfg) and not old.get("metric_failed"):
        found |= differences(then.score, now.score)
    if cfg.resume_from and cfg.resume_from != old["resume_from"]:
        found["resume_from"] = "resume_from changed"
    if cfg.train and old["inference_only"]:
        found["train"] = "train False -> True"
    return found


def _differences_after_training(now: Fingerprint, old: Manifest) -> dict[str, str]:
    return differences(old["predicted_with"], now.score | now.outputs)


def _needs_other_accumulation(cfg: Config, old: Manifest, changed: dict[str, str]) -> bool:
    resuming = changed.keys() == {WINDOW} or cfg.resume == "always"
    return resuming and WINDOW in changed and old["world_size"] != cfg.world_size


def _for_training(cfg: Config, now: Fingerprint, run: RunFolder, old: Manifest) -> Claim:
    if not old or cfg.resume == "never":
        return _start_anew(cfg, now, run, "resume is never" if old else "they have no manifest")
    changed = _differences(cfg, now, old)
    what = first_few(changed.values(), 8)
    if not changed and (moved := differences(old["paths"], absolute_paths(cfg))):
        warn(
            f"Other paths do not make another experiment: {first_few(moved.values())}. If they do, give --resume never."
        )
    if run.finished or "trained" in old:
        if changed and cfg.resume == "always" and not cfg.resume_from:
            if not run.checkpoint("last").exists():
                raise UsageError(f"The finished run in {run.path} kept no checkpoint to go on from.")
            return _start_anew(cfg, now, run, what, start_from=run.checkpoint("last"))
        if changed:
            return _start_anew(cfg, now, run, what)
        after = _differences_after_training(now, old)
        if run.finished and not after:
            return Claim(run, "nothing", old)
        say(f"Seed {run.seed} is trained, and predicts again{': ' if after else ''}{first_few(after.values(), 8)}.")
        return _predict_again(cfg, now, run, old)

    if run.states() and _needs_other_accumulation(cfg, old, changed):
        window = old["parts"]["weights"][WINDOW]
        accumulation, left_over = divmod(window, cfg.world_size)
        raise UsageError(
            f"The unfinished run in {run.path} takes {window} micro-batch(es) a step. "
            + (
                f"{cfg.world_size} ranks cannot: use {old['world_size']} with grad_accumulation "
                f"{window // old['world_size']}, or start anew with --resume never."
                if left_over
                else f"To resume on {cfg.world_size} rank(s), give --grad_accumulation {accumulation}."
            )
        )
    if changed and (cfg.resume != "always" or "resume_from" in changed):
        return _start_anew(cfg, now, run, what)
    if changed:
        warn(f"Going on although this differs: {what}.")
    kept = {key: old[key] for key in ("id", "started", "seed_drawn", "resume_from", "start_from")}
    return Claim(run, "resume", _manifest(cfg, now, run) | kept)


def _for_predicting(cfg: Config, now: Fingerprint, run: RunFolder, old: Manifest) -> Claim:
    if old and _has_weights_for(cfg, now, run, old | {"finished": run.finished}):
        changed = differences(old["parts"]["weights"], now.weights)
        if noted := [words for key, words in changed.items() if key not in (WINDOW, "pretrained_weights")]:
            warn(f"The weights were trained with other settings: {first_few(noted, 8)}.")
        return _predict_again(cfg, now, run, old)
    pretrained = for_fold(cfg, "pretrained_weights")
    if old and _is_fine_tuning(cfg, now, old | {"finished": run.finished}):
        raise UsageError(f"Seed {run.seed} in {run.path} has not finished. Finish it, or name another output_dir.")
    if not pretrained:
        raise UsageError(f"train is False, but {run.path} has no finished run, and pretrained_weights is not set.")
    if not os.path.exists(pretrained):
        raise UsageError(f"pretrained_weights is {pretrained}, which does not exist.")
    claim = _start_anew(cfg, now, run, "this predicts with pretrained_weights")
    claim.action = "predict"
    return claim


def _own_file(run: RunFolder, path: str | Path | None) -> Path | None:
    """The path, relative to the fold's folder, if it leads to one of this run's files."""
    if path and Path(path).resolve().is_relative_to(run.path.resolve()):
        relative = Path(path).resolve().relative_to(run.path.resolve())
        return relative if relative.parts and seed_of(relative.parts[0]) == run.seed else None
    return None


def _has_weights_for(cfg: Config, now: Fingerprint, run: RunFolder, old: Manifest) -> bool:
    """Whether `--train False` means this run's weights, and not those of pretrained_weights."""
    if old["inference_only"] or not (old["finished"] or "trained" in old):
        return False
    return bool(_own_file(run, for_fold(cfg, "pretrained_weights"))) or _started_from_the_same(cfg, now, old)


def _is_fine_tuning(cfg: Config, now: Fingerprint, old: Manifest) -> bool:
    """Whether `--train False` would predict with what an unfinished run started from, in place of its weights."""
    return not (old["inference_only"] or old["finished"]) and _started_from_the_same(cfg, now, old)


def _started_from_the_same(cfg: Config, now: Fingerprint, old: Manifest) -> bool:
    pretrained = for_fold(cfg, "pretrained_weights")
    if not pretrained:
        return True
    if old["parts"]["weights"].get("pretrained_weights") and not os.path.exists(pretrained):
        return "pretrained_weights" not in cfg.config_overrides  # what the run started from is no longer needed
    return not any("pretrained_weights" in key for key in _differences(cfg, now, old))


def _predict_again(cfg: Config, now: Fingerprint, run: RunFolder, old: Manifest) -> Claim:
    chosen = None if cfg.train else _own_file(run, for_fold(cfg, "pretrained_weights"))
    weights = run.path / chosen if chosen else run.checkpoint(cfg.final_weights)
    if not weights.exists():
        raise UsageError(f"The run kept no {weights} to predict with. To train it anew, give --resume never.")
    outputs = [run.result, run.submission, run.config, run.source]
    outputs += [file(stage) for stage in ("val", "test") for file in (run.outputs, run.predictions)]
    aside = run.move_aside([file for file in outputs if file.exists()]) if run.finished else None
    if aside:
        say(f"The earlier predictions are in {aside}.")
    fresh = _manifest(cfg, now, run)
    manifest = old | {key: fresh[key] for key in ("predicted_with", "config", "bucket")}
    if old.get("metric_failed"):
        manifest["parts"] = old["parts"] | {"score": now.score}
    manifest["fingerprint"] = Fingerprint(**manifest["parts"]).digest(score_decides_weights(cfg))
    return Claim(run, "predict", manifest, weights=weights, aside=aside)


def _start_anew(cfg: Config, now: Fingerprint, run: RunFolder, why: str, start_from: Path | None = None) -> Claim:
    if _own_file(run, for_fold(cfg, "pretrained_weights")):
        raise UsageError("pretrained_weights is a file that this run would replace. Use another seed or output_dir.")
    if cfg.resume_from and cfg.train:
        start_from = Path(cfg.resume_from)
        if not start_from.exists():
            raise UsageError(f"resume_from is {start_from}, which does not exist.")
    own, aside = _own_file(run, start_from), None
    if run.entries():
        aside = run.move_aside(run.entries())
        say(f"The earlier files of seed {run.seed} are moved to {aside}: {why}.")
        start_from = aside / own if own else start_from
    manifest = _manifest(cfg, now, run) | {"start_from": start_from and str(start_from)}
    return Claim(run, "train", manifest, aside=aside)


def _manifest(cfg: Config, now: Fingerprint, run: RunFolder) -> Manifest:
    return {
        "format": FORMAT,
        "id": uuid.uuid4().hex,
        "started": time.time(),
        "seed": run.seed,
        "seed_drawn": cfg.seed < 0,
        "fold": cfg.fold,
        "config": cfg.config_file.stem,
        "fingerprint": now.digest(score_decides_weights(cfg)),
        "parts": asdict(now),
        "predicted_with": now.score | now.outputs,
        "paths": absolute_paths(cfg),
        "world_size": cfg.world_size,
        "inference_only": not cfg.train,
        "resume_from": cfg.resume_from,
        "bucket": cfg.s3_bucket_name,
    }
