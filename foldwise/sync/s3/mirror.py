"""A run's copy in the bucket, kept up while it trains."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from foldwise.core.console import say, warn
from foldwise.core.errors import FoldwiseError
from foldwise.store.plan import Found
from foldwise.store.records import Manifest
from foldwise.store.run_folder import RunFolder
from foldwise.sync.s3.bucket import Bucket, BucketError
from foldwise.sync.s3.download import Downloader
from foldwise.sync.s3.layout import RemoteRun, runs_among, stored_manifest
from foldwise.sync.s3.patience import open_for_writing, pauses, persist
from foldwise.sync.s3.settings import Settings
from foldwise.sync.s3.snapshot import Changed
from foldwise.sync.s3.upload import Uploader

REST_SECONDS = 0.25  # between two syncs, however often the mirror is poked
UNPOKED_SECONDS = 300
LONGEST_PAUSE = 60
PATIENCE_WHILE_TRAINING = 10

T = TypeVar("T")


class Mirror:
    """The bucket's side of one fold's folder. Building it checks the bucket and the key."""

    def __init__(self, cfg: Any, folder: Path) -> None:
        self.settings = Settings.of(cfg)
        self.folder = Path(folder).absolute()
        self.root = self.folder.parent
        self.bucket = open_for_writing(self.settings)
        self._uploader = Uploader(self.bucket, self.root)
        self._pokes: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler
        self._following: tuple[RunFolder, threading.Thread, threading.Event] | None = None

    def runs(self) -> list[Found]:
        """This fold's runs in the bucket."""

        def read() -> list[Found]:
            listing = self.bucket.listing(f"{self.folder.name}/")
            runs = (run for run in runs_among(listing, self.root) if run.path == self.folder)
            remotes = (RemoteRun(self.bucket, self.root, run, listing) for run in runs)
            return [
                Found(remote.run, Manifest.from_json(remote.manifest, self.settings.url), remote.finished)
                for remote in remotes
                if remote.manifest
            ]

        return self._reading(read)

    def fetch(self, run: RunFolder) -> bool:
        """Download the run if the disk lacks it or is behind. The caller holds the run's lock."""
        run = RunFolder(self.folder, run.seed)
        downloader = Downloader(self.bucket, self.root)

        def receive() -> bool:
            remote, manifest = RemoteRun(self.bucket, self.root, run), stored_manifest(run)
            if not remote.manifest or (manifest and not (remote.is_same_run(manifest) and remote.lead() > 0)):
                return False
            downloader.receive_run(remote)
            return True

        fetched = self._reading(receive)
        if fetched:
            say(f"Downloaded seed {run.seed} from {self.settings.url}{self.folder.name}/")
        return fetched

    def follow(self, run: RunFolder) -> None:
        """From now until `finish`, upload the run in the background whenever poked."""
        run, stop = RunFolder(self.folder, run.seed), threading.Event()
        thread = threading.Thread(target=self._keep_up, args=(run, stop), name="s3-mirror", daemon=True)
        self._following = (run, thread, stop)
        self.bucket.abandoned = False
        thread.start()

    def poke(self) -> None:
        """Say that files changed."""
        if self._pokes.empty():
            self._pokes.put(None)

    def finish(self, patience: float | None = None) -> None:
        """Upload what is left, giving up when nothing has moved for `patience` seconds."""
        if self._following is None:
            return
        (run, thread, stop), self._following = self._following, None
        stop.set()
        self.poke()

        def last_sync() -> None:
            thread.join()
            self._uploader.send_run(run)

        try:
            persist(self.bucket, last_sync, self.settings.s3_retry_seconds if patience is None else patience)
        except (FoldwiseError, OSError) as error:
            raise self.settings.incomplete(self.root, error, "give the same train command again, or ") from None

    def _keep_up(self, run: RunFolder, stop: threading.Event) -> None:
        waits, warned = pauses(LONGEST_PAUSE), False
        while not stop.is_set():
            try:
                self._uploader.send_run(run)
            except (Changed, FileNotFoundError):
                stop.wait(next(waits))
            except Exception as error:  # whatever it is, training goes on, and `finish` tells what is left
                if not warned and not stop.is_set():
                    warn(f"The upload to {self.settings.url} failed: {error}. Training goes on, and it is tried again.")
                warned = True
                stop.wait(next(waits))
            else:
                if warned:
                    say(f"The upload to {self.settings.url} has caught up.")
                waits, warned = pauses(LONGEST_PAUSE), False
                if not stop.wait(REST_SECONDS):
                    with suppress(queue.Empty):
                        self._pokes.get(timeout=UNPOKED_SECONDS)

    def _reading(self, work: Callable[[], T]) -> T:
        try:
            return persist(self.bucket, work, self.settings.s3_retry_seconds)
        except BucketError as error:
            raise BucketError(f"Cannot read {self.settings.url}: {error}. Give the same command again.") from None


def upload_s3(cfg: Any) -> None:
    """Upload the run, and the files that you put in its folder, now. Does nothing without a bucket or on other ranks.

    A failure is a warning while the run trains, and UploadIncomplete once it has finished.
    """
    settings = Settings.of(cfg)
    if not settings.s3_bucket_name or getattr(cfg, "rank", 0) != 0:
        return
    run = RunFolder(Path(cfg.run_dir).absolute(), cfg.seed)
    uploader = Uploader(Bucket(settings), run.path.parent)
    training = run.manifest.exists() and not run.finished

    def send() -> None:
        uploader.send_loose_files(run.path)
        uploader.send_run(run, unless_behind=True)

    try:
        patience = settings.s3_retry_seconds
        persist(uploader.bucket, send, min(patience, PATIENCE_WHILE_TRAINING) if training else patience)
    except (FoldwiseError, OSError) as error:
        incomplete = settings.incomplete(uploader.root, error)
        if not training:
            raise incomplete from None
        warn(str(incomplete))
