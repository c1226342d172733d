"""Each scan's errors, and pictures of the first test scans."""

import re
from typing import Any

import pandas as pd

import foldwise as fw


def post_process_pipeline(cfg: fw.Config, val_data: dict[str, Any], val_df: None) -> pd.DataFrame:
    n_pictures = cfg.picture_batches * cfg.batch_size_test
    for number, example in enumerate(val_data.get("examples", [])[:n_pictures]):
        save_example(cfg, example, number)
    if "mse" not in val_data:
        return pd.DataFrame(index=val_data["scan"])
    return pd.DataFrame(val_data["mse"].numpy(), index=val_data["scan"], columns=cfg.components)


def save_example(cfg: fw.Config, example: dict[str, Any], number: int) -> None:
    folder = cfg.run_dir / f"pictures_seed{cfg.seed}"
    folder.mkdir(exist_ok=True)
    key = example["scan"].rpartition("/")[2]
    stem = f"{number:03d}_" + re.sub(r"[^\w-]", "_", key)
    draw(cfg, example).savefig(folder / f"{stem}.png")
    if example["xyz"]:
        (folder / f"{stem}.xyz").write_text(example["xyz"], encoding="utf-8", newline="")


def draw(cfg: fw.Config, example: dict[str, Any]) -> Any:
    """A figure with a row for each tip, from far to near, then one for each component."""
    n_rows = len(cfg.tips) + len(cfg.components)
    figure = fw.import_extra("matplotlib.figure", "afm").Figure(figsize=(8, 2.5 * n_rows))
    figure.suptitle(example["scan"], parse_math=False)
    figure.subplots_adjust(left=0.02, right=0.86, bottom=0.02, top=0.9, wspace=0.05)
    axes = figure.subplots(n_rows, 3)
    for axis in axes.flat:
        axis.set_axis_off()

    for index, tip in enumerate(cfg.tips):
        stack = example["stacks"][index]
        slices = {"far": stack[0], "middle": stack[len(stack) // 2], "near": stack[-1]}
        for axis, height in zip(axes[index], slices, strict=True):
            show(axis, slices[height], f"input: tip {tip}, {height}", cmap="afmhot")

    for index, component in enumerate(cfg.components):
        maps = {"prediction": example["preds"][index]}
        if "maps" in example:
            maps["reference"] = example["maps"][index]
            maps["error"] = maps["prediction"] - maps["reference"]
        limit = max(float(image.abs().max()) for image in maps.values())  # one colour scale for the row
        for axis, kind in zip(axes[len(cfg.tips) + index], maps, strict=False):
            shown = show(axis, maps[kind], f"{component}: {kind}", cmap="coolwarm", vmin=-limit, vmax=limit)
        figure.colorbar(shown, cax=axis.inset_axes((1.05, 0, 0.06, 1)))
    return figure


def show(axis: Any, image: Any, title: str, **style: Any) -> Any:
    axis.set_title(title, fontsize=10, parse_math=False)
    return axis.imshow(image.T.numpy(), origin="lower", **style)
