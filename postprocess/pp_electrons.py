"""The points that the network and the classical centroid find in each frame, beside the true ones."""

from typing import Any

import numpy as np
import pandas as pd

import foldwise as fw
from pp_parts.electrons_centroid import centroids


def post_process_pipeline(cfg: fw.Config, val_data: dict[str, Any], val_df: pd.DataFrame | None) -> pd.DataFrame:
    """A row for each point. `kept` marks those that count as found; the others only extend the curve behind AP."""
    parts = []
    for index in np.argsort(val_data["frame"]):
        frame = val_data["frame"][index]
        truth = val_data["points"][index].numpy()
        parts.append(point_rows(frame, "truth", truth, np.ones(len(truth)), min_score=0))

        found = val_data["found"][index].numpy()
        confidence = val_data["confidence"][index].numpy()
        parts.append(point_rows(frame, "network", found, confidence, cfg.min_confidence))

        pixels = val_data["pixels"][index].numpy()
        charge = val_data["charge"][index].numpy()
        centres, total_charge = centroids(pixels, charge, **cfg.centroid)
        parts.append(point_rows(frame, "centroid", centres, total_charge, cfg.centroid_min_kev))

    table = pd.concat(parts, ignore_index=True)
    if cfg.curr_stage == "test":
        kept = table[table["kept"]].drop(columns="kept")
        kept.to_csv(cfg.run_dir / f"points_seed{cfg.seed}.csv", index=False)
    return table


def point_rows(frame: int, source: str, points: np.ndarray, score: np.ndarray, min_score: float) -> pd.DataFrame:
    table = pd.DataFrame({"frame": frame, "source": source, "y": points[:, 0], "x": points[:, 1], "score": score})
    table["kept"] = score >= min_score
    return table
