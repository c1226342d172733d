"""Each scan's errors, and pictures of the first test scans."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

import foldwise as fw


def post_process_pipeline(cfg: fw.Config, val_data: dict[str, Any], val_df: None) -> pd.DataFrame:
    folder = cfg.run_dir / f"pictures_seed{cfg.seed}"
    for number, example in enumerate(val_data.get("examples", [])[: cfg.picture_batches * cfg.batch_size_test]):
        folder.mkdir(exist_ok=True)
        stem = f"{number:03d}_" + re.sub(r"[^\w-]", "_", example["scan"].rpartition("/")[2])
        draw(cfg, example, folder / f"{stem}.png")
        if example["xyz"]:
            (folder / f"{stem}.xyz").write_text(example["xyz"], encoding="utf-8", newline="")
    if "mse" not in val_data:
        return pd.DataFrame(index=val_data["scan"])
    return pd.DataFrame(val_data["mse"].numpy(), index=val_data["scan"], columns=cfg.components)


def draw(cfg: fw.Config, example: dict[str, Any], path: Path) -> None:
    """A row for each tip, from far to near, then one for each component, on one colour scale."""
    rows = len(cfg.tips) + len(cfg.components)
    figure = fw.import_extra("matplotlib.figure", "afm").Figure(figsize=(8, 2.5 * rows))
    figure.suptitle(example["scan"], parse_math=False)
    figure.subplots_adjust(left=0.02, right=0.86, bottom=0.02, top=0.9, wspace=0.05)
    axes = figure.subplots(rows, 3)
    for axis in axes.flat:
        axis.set_axis_off()

    def show(axis: Any, image: Any, title: str, **style: Any) -> Any:
        axis.set_title(title, fontsize=10, parse_math=False)
        return axis.imshow(image.T.numpy(), origin="lower", **style)

    for row, tip, stack in zip(axes, cfg.tips, example["stacks"], strict=False):
        for axis, z, height in zip(row, (0, len(stack) // 2, -1), ("far", "middle", "near"), strict=True):
            show(axis, stack[z], f"input: tip {tip}, {height}", cmap="afmhot")
    for index, (row, component) in enumerate(zip(axes[len(cfg.tips) :], cfg.components, strict=True)):
        maps = {"prediction": example["preds"][index]}
        if "maps" in example:
            maps |= {"reference": example["maps"][index], "error": example["preds"][index] - example["maps"][index]}
        limit = max(float(image.abs().max()) for image in maps.values())
        for axis, (kind, image) in zip(row, maps.items(), strict=False):
            shown = show(axis, image, f"{component}: {kind}", cmap="coolwarm", vmin=-limit, vmax=limit)
        figure.colorbar(shown, cax=axis.inset_axes((1.05, 0, 0.06, 1)))
    figure.savefig(path, format="png")
