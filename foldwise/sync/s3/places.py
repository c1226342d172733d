"""Under which name an experiment lies in the bucket, so that two folders of one name never share their keys.

The default output_dir has the plain name, and `out/a` has `name@out+a`. Format 1 put both under the plain name.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from foldwise.store.run_folder import RunFolder
from foldwise.sync.s3.bucket import Bucket, Stored
from foldwise.sync.s3.errors import Damaged
from foldwise.sync.s3.names import name_of, runs_among
from foldwise.sync.s3.settings import DEFAULT_FOLDER, folder_path, is_outside, portable_folder


@dataclass(frozen=True)
class Origin:
    """The output_dir that a run in the bucket came from."""

    folder: str  # as `portable_folder` spells it
    is_of_format_1: bool = False

    def is_of(self, folder: str, name: str) -> bool:
        if self.folder == folder:
            return True
        # A config may build its output_dir from __file__, and the competition folder may have moved since.
        ends_alike = is_outside(self.folder) and self.folder.endswith(f"/{folder_path(folder, name)}")
        return self.is_of_format_1 and ends_alike

    def may_have_moved_to(self, folder: str, name: str, run: RunFolder) -> bool:
        """Whether the same command may have meant `folder`, on a machine whose disks have other names."""
        if not is_outside(self.folder) and not is_outside(folder):
            return False
        there = Path(os.path.expanduser(folder_path(self.folder, name)), run.path.name, run.manifest.name)
        return not os.path.exists(there)


def place_to_write(bucket: Bucket, root: Path) -> str:
    settings = bucket.settings
    if settings.place_by_folder in bucket.places():
        return settings.place_by_folder
    plain = bucket.at(settings.name)
    listing = plain.listing()
    origins = [origin_of(plain, listing, run, root) for run in runs_among(listing, root) if run.path.parent == root]
    has_only_ours = all(origin.is_of(settings.folder, settings.name) for origin in origins)
    if has_only_ours and (origins or settings.folder == DEFAULT_FOLDER):
        return settings.name
    return settings.place_by_folder


def origin_of(bucket: Bucket, listing: dict[str, Stored], run: RunFolder, root: Path) -> Origin:
    """An uploaded manifest has it as metadata. Of format 1, the saved config tells."""
    folder = bucket.origin(name_of(run.manifest, root))
    if folder is not None:
        return Origin(folder)
    config = name_of(run.config, root)
    try:
        saved = json.loads(bucket.read(config)) if config in listing else {}
        return Origin(portable_folder(saved.get("output_dir"), saved.get("name")), is_of_format_1=True)
    except (ValueError, AttributeError, Damaged):
        return Origin(DEFAULT_FOLDER, is_of_format_1=True)
