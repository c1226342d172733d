"""Making the bucket equal to the disk, in an order that leaves it resumable after every single request."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path

from filelock import FileLock

from foldwise.store.run_folder import REPLACED, RunFolder, state_step
from foldwise.sync.s3.bucket import Bucket, Stored
from foldwise.sync.s3.layout import (
    RemoteRun,
    folder_name,
    has_trained,
    names_under,
    outside_runs,
    runs_among,
    stored_manifest,
    travels,
)
from foldwise.sync.s3.snapshot import Changed, Snapshot


class Uploader:
    """Uploads from `root`, an experiment's folder. Every method can be called again after a failure."""

    def __init__(self, bucket: Bucket, root: Path) -> None:
        self.bucket, self.root = bucket, root
        self.sent: dict[str, int] = {}

    def send_loose_files(self, folder: Path) -> None:
        """The files under a folder that belong to no run. None is ever deleted from the bucket."""
        listing = self.bucket.listing(folder_name(folder, self.root))
        names = names_under(folder, self.root)
        for name in outside_runs(names, runs_among([*names, *listing], self.root), self.root):
            self._send_file(self.root / name, listing)

    def send_run(self, run: RunFolder, unless_behind: bool = False) -> bool:
        """False if the bucket was left alone because it is further on."""
        with _one_uploader(run), ExitStack() as held:
            if not run.manifest.exists():
                return True
            remote = RemoteRun(self.bucket, self.root, run)
            if unless_behind and remote.is_same_run(stored_manifest(run)) and remote.lead() > 0:
                return False
            # The manifest and what vouches for the rest (the result, or the newest state) are held from here on.
            # All other files are opened later, so they are at least as new, and a slow upload still gets a state up.
            manifest = held.enter_context(self._open(run.manifest))
            states = run.states()
            seals = [run.result] if run.finished else states[:1]
            seal = {path: held.enter_context(self._open(path)) for path in seals}
            described = stored_manifest(run)
            finished = run.result in seal

            self._make_room(remote, described, finished, states)
            was_finished = remote.finished
            if "trained" not in described:
                self._send(run.manifest, manifest, remote.objects)
            elif remote.name(run.manifest) not in remote.objects:
                # `trained` promises the final weights, so it has to wait for them.
                early = {key: value for key, value in described.items() if key != "trained"}
                self._send(run.manifest, Snapshot.of_bytes(json.dumps(early).encode()), remote.objects)
            files = [file for file in run.files() if file not in (run.manifest, run.result)]
            files = [file for file in files if run.resume not in file.parents and travels(remote.name(file))]
            for file in files:
                self._send_file(file, remote.objects)
            if manifest.read() != run.manifest.read_bytes() or (finished and not run.finished):
                raise Changed("the run was started again during its upload")
            self._send(run.manifest, manifest, remote.objects)
            if not was_finished:  # a finished run stays whole there when its weights are deleted here to free the disk
                wanted = {*map(remote.name, [run.manifest, *files]), *remote.states()}
                self._delete(remote, [name for name in remote.objects if name not in wanted])

            for path, snapshot in seal.items():
                self._send(path, snapshot, remote.objects)
            kept = [] if finished else states
            for older in kept[1:]:
                self._send_file(older, remote.objects)
            if seal:
                self._delete(remote, [name for name in remote.states() if self.root / name not in kept])
            return True

    def _make_room(self, remote: RemoteRun, manifest: dict, finished: bool, states: list[Path]) -> None:
        """Put under `replaced/` whatever the upload would otherwise destroy or contradict."""
        run = remote.run
        if not remote.is_same_run(manifest):
            self._keep_copies(remote, remote.objects)
            first = [remote.name(run.manifest), remote.name(run.result)]
            self._delete(remote, [*first, *remote.objects])
        elif remote.finished:
            outputs = [name for name in remote.objects if name not in remote.states()]
            differing = [name for name in outputs if not remote.holds(self.root / name)]
            if finished and remote.name(run.result) not in differing:
                self._keep_copies(remote, [name for name in differing if (self.root / name).exists()])
                return
            # Predicting again may yet rewrite anything but the weights.
            weights = remote.folder + "checkpoint_"
            safe = [name for name in outputs if name.startswith(weights) and has_trained(manifest, finished)]
            self._keep_copies(remote, [name for name in outputs if name in differing or name not in safe])
            self._delete(remote, [remote.name(run.result)])
        elif not finished and "trained" not in manifest:
            # The run went back to an earlier state, and its log no longer reaches the later ones.
            newest = (state_step(states[0].name) or 0) if states else -1
            later = [name for name, step in remote.states().items() if step > newest]
            if later and not run.finished:
                self._keep_copies(remote, later)
                self._delete(remote, later)

    def _keep_copies(self, remote: RemoteRun, names: Iterable[str]) -> None:
        """The folder is named by what it gets, so that a second try fills the same one, and no other is touched."""
        objects = [remote.objects[name] for name in sorted(names)]
        if not objects:
            return
        content = hashlib.sha256(repr([(stored.name, stored.etag) for stored in objects]).encode()).hexdigest()[:8]
        written = max(stored.modified for stored in objects)
        aside = f"{remote.folder}{REPLACED}/{written:%Y%m%d-%H%M%S}-seed{remote.run.seed}-{content}/"
        copied = self.bucket.listing(aside)
        for stored in objects:
            name = aside + stored.name.removeprefix(remote.folder)
            if name not in copied or copied[name].size != stored.size:
                self.bucket.copy(stored, name)

    def _delete(self, remote: RemoteRun, names: Iterable[str]) -> None:
        for name in names:
            if name in remote.objects:
                self.bucket.delete(name)
                self.bucket.progressed()
                del remote.objects[name]

    def _open(self, path: Path) -> AbstractContextManager[Snapshot]:
        return Snapshot.open(path, self.bucket.progressed)

    def _send_file(self, path: Path, objects: dict[str, Stored]) -> None:
        with suppress(FileNotFoundError), self._open(path) as snapshot:
            self._send(path, snapshot, objects)

    def _send(self, path: Path, snapshot: Snapshot, objects: dict[str, Stored]) -> None:
        name = path.relative_to(self.root).as_posix()
        if not self.bucket.holds(objects.get(name), snapshot):
            objects[name] = self.bucket.upload(name, snapshot)
            self.sent[name] = snapshot.size


def _one_uploader(run: RunFolder) -> AbstractContextManager[object]:
    """Two at once, in any threads or processes, could put an older log over a newer one."""
    return FileLock(run.path / f".upload_seed{run.seed}") if os.access(run.path, os.W_OK) else nullcontext()
