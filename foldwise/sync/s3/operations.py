"""What a run, `push` and `pull` ask of the bucket. These run in the worker, which repeats one that fails."""

from dataclasses import dataclass, replace
from pathlib import Path

from foldwise.store.records import Manifest
from foldwise.store.run_folder import RunFolder
from foldwise.sync.s3.bucket import Bucket, Stored
from foldwise.sync.s3.download import Downloader, Downloads
from foldwise.sync.s3.errors import Damaged
from foldwise.sync.s3.names import folder_name, outside_runs, run_title, runs_among
from foldwise.sync.s3.places import origin_of, place_to_write
from foldwise.sync.s3.remote_run import RemoteRun
from foldwise.sync.s3.upload import Uploader


@dataclass(frozen=True)
class ListedRun:
    folder: RunFolder
    manifest: Manifest
    finished: bool
    place: str | None = None  # if it lies under another name than the experiment's
    only_if_wanted: bool = False  # it may be another experiment's, and then has other settings


@dataclass(frozen=True)
class ListedExperiment:
    runs: list[RunFolder]
    loose_files: list[Stored]


class Operations:
    """`root` is the experiment's folder on disk."""

    def __init__(self, bucket: Bucket, root: Path) -> None:
        self._bucket = bucket
        self._root = root
        self._uploader = Uploader(bucket, root)
        self._downloader = Downloader(bucket, root)

    def check_writable(self) -> None:
        self._bucket.check_writable()

    def place_to_write(self) -> str:
        return place_to_write(self._bucket, self._root)

    def places(self) -> list[str]:
        """All the names that experiments of this name have in the bucket."""
        name = self._bucket.settings.name
        if self._bucket.at(name).has_files():
            return [name, *self._bucket.places()]
        return self._bucket.places()

    def send_run(self, run: RunFolder) -> None:
        self._uploader.send_run(run)

    def send_run_unless_behind(self, run: RunFolder) -> bool:
        """False if the bucket was left alone because it is further on."""
        return self._uploader.send_run(run, unless_behind=True)

    def send_loose_files(self, folder: Path) -> None:
        self._uploader.send_loose_files(folder)

    def uploads(self) -> dict[str, int]:
        return self._uploader.sent

    def downloads(self) -> Downloads:
        return self._downloader.done

    def list_fold(self, folder: Path) -> list[ListedRun]:
        listing = self._bucket.listing(folder_name(folder, self._root))
        return self._listed(
            self._bucket, listing, [run for run in runs_among(listing, self._root) if run.path == folder]
        )

    def list_fold_elsewhere(self, folder: Path) -> list[ListedRun]:
        """The runs that the same command may have left under another name, from another machine or from format 1."""
        settings = self._bucket.settings
        found = []
        for place in [settings.name, *self._bucket.places()]:
            if place == settings.likely_place:
                continue
            bucket = self._bucket.at(place)
            listing = bucket.listing(folder_name(folder, self._root))
            for run in runs_among(listing, self._root):
                if run.path != folder:
                    continue
                origin = origin_of(bucket, listing, run, self._root)
                is_ours = origin.is_of(settings.folder, settings.name)
                if not is_ours and not origin.may_have_moved_to(settings.folder, settings.name, run):
                    continue
                # The settings of a run of format 1 can be compared only once its source is on disk.
                only_if_wanted = not is_ours and not origin.is_of_format_1
                for listed in self._listed(bucket, listing, [run]):
                    found.append(replace(listed, place=place, only_if_wanted=only_if_wanted))
        return found

    def _listed(self, bucket: Bucket, listing: dict[str, Stored], runs: list[RunFolder]) -> list[ListedRun]:
        remotes = [RemoteRun(bucket, self._root, run, listing) for run in runs]
        return [ListedRun(remote.run, remote.manifest, remote.finished) for remote in remotes if remote.manifest]

    def list_experiment(self) -> ListedExperiment | None:
        """What can be downloaded, or None if the bucket has nothing of that name."""
        listing = self._bucket.listing()
        if not listing:
            return None
        names = [name for name in listing if self._downloader.accept_or_warn(name, self._root)]
        runs = runs_among(names, self._root)
        return ListedExperiment(runs, [listing[name] for name in outside_runs(names, runs, self._root)])

    def differing_files(self, objects: list[Stored]) -> list[Path]:
        """The local files that a download of these objects would move aside."""
        files = []
        for stored in objects:
            file = self._root / stored.name
            if file.exists() and not self._bucket.holds_file(stored, file):
                files.append(file)
        return files

    def fetch_run(self, run: RunFolder, place: str | None = None) -> bool:
        """Download the run if the disk lacks it or is behind, and say whether it was. The caller holds its lock."""
        bucket = self._bucket if place is None else self._bucket.at(place)
        remote = RemoteRun(bucket, self._root, run)
        if remote.manifest is None:
            return False
        if run.manifest.exists() and not remote.is_ahead_of_disk():
            return False
        Downloader(bucket, self._root).receive_run(remote)
        return True

    def fetch_in_place_of_another(self, run: RunFolder) -> bool:
        """The disk's run of that seed moves aside. Not if the bucket's can come back from the disk's `replaced/`."""
        remote = RemoteRun(self._bucket, self._root, run)
        if remote.manifest is None or remote.is_aside_on_disk():
            return False
        self._downloader.receive_run(remote)
        return True

    def pull_run(self, run: RunFolder) -> str | None:
        """Download the run, even in place of another of its seed. Returns why not, if it was left alone."""
        title = run_title(run, self._root)
        lock = run.try_lock()
        if lock is None:
            return f"Left {title} as it is: a live process holds it."
        try:
            remote = RemoteRun(self._bucket, self._root, run)
            if remote.manifest is None:
                raise Damaged(f"The manifest of {title} in the bucket cannot be read.")
            if remote.is_behind_disk():
                return f"Left {title} as it is: the disk's copy is further on."
            if remote.was_replaced_on_disk():
                self._downloader.receive_missing_weights(remote)
                return f"Left {title} as it is: the disk's copy took the place of the bucket's."
            self._downloader.receive_run(remote)
            return None
        finally:
            lock.release()

    def pull_file(self, stored: Stored) -> str | None:
        """Download a file that belongs to no run in the bucket. Returns why not, if it was skipped."""
        local_runs = []
        for folder in (self._root / stored.name).parents:
            if folder.is_relative_to(self._root):
                local_runs += RunFolder.all_in(folder)
        # The bucket may hold files of a seed without its manifest. They must not mix with a local run of that seed.
        if not outside_runs([stored.name], local_runs, self._root):
            return f"Skipped {stored.name}: the bucket has no run that it belongs to, and the disk has."
        self._downloader.receive_file(stored)
        return None
