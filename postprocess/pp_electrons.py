"""The points that the network and the classical centroid find in each frame, beside the true ones."""

from typing import Any

import numpy as np
import pandas as pd

import foldwise as fw
from centroid_electrons import centroids


def post_process_pipeline(cfg: fw.Config, val_data: dict[str, Any], val_df: pd.DataFrame | None) -> pd.DataFrame:
    """A row for each point. `kept` marks those that count as found; the others only extend the curve behind AP."""
    parts = []
    for index in np.argsort(val_data["frame"]):
        pixels, charge, truth, found, confidence = (
            val_data[key][index].numpy() for key in ("pixels", "charge", "points", "found", "confidence")
        )
        centres, total = centroids(pixels, charge, **cfg.centroid)
        for source, points, score, least in (
            ("truth", truth, np.ones(len(truth)), 0),
            ("network", found, confidence, cfg.min_confidence),
            ("centroid", centres, total, cfg.centroid_min_kev),
        ):
            columns = {"y": points[:, 0], "x": points[:, 1], "score": score, "kept": score >= least}
            parts.append(pd.DataFrame({"frame": val_data["frame"][index], "source": source, **columns}))
    table = pd.concat(parts, ignore_index=True)
    if cfg.curr_stage == "test":
        table[table["kept"]].drop(columns="kept").to_csv(cfg.run_dir / f"points_seed{cfg.seed}.csv", index=False)
    return table
