"""Where the images that a table names lie, by the keys that the recipes use."""

import os
from pathlib import Path

import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.core.tables.values import cell_text
from foldwise.workflow.target_kinds import is_mask_file


def image_folder(cfg: Config, table: str, is_test: bool = False) -> Path:
    """`table` is the path of the table that names them."""
    folder = getattr(cfg, "data_folder", None)
    if is_test:
        folder = getattr(cfg, "test_data_folder", None) or folder
    return Path(folder or Path(table).parent).expanduser()


def find_image(cfg: Config, row: pd.Series, folder: Path) -> Path | None:
    """The file in `image_col`, or without that key the first that a cell names, other than a target's."""
    image_col = getattr(cfg, "image_col", None)
    if image_col in row:
        files = [folder / f"{cell_text(row[image_col])}{getattr(cfg, 'image_suffix', None) or ''}"]
    else:
        names = filter(is_mask_file, row.drop(as_list(cfg.target_cols), errors="ignore"))
        files = [place / name for name in names for place in (folder, Path())]
    return next(filter(os.path.isfile, files), None)
