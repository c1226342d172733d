"""Precision, recall and AP at several distances, and the position error, for the network and the centroid."""

import numpy as np
import pandas as pd

import foldwise as fw
from matching_electrons import average_precision, hits, matched_distances


def calc_metric(cfg: fw.Config, pp_out: pd.DataFrame, val_df: object, pre: str = "val") -> dict[str, float]:
    network, centroid = (figures(cfg, pp_out, source) for source in ("network", "centroid"))
    score = float(np.mean([value for name, value in network.items() if name.startswith("ap_")]))
    return {"score": score} | network | {f"centroid_{name}": value for name, value in centroid.items()}


def figures(cfg: fw.Config, table: pd.DataFrame, source: str) -> dict[str, float]:
    points = table[["y", "x"]].to_numpy(float) * cfg.pixel_um
    score, kept = table["score"].to_numpy(), table["kept"].to_numpy()
    is_found, is_true = ((table["source"] == name).to_numpy() for name in (source, "truth"))
    frames = [(rows[is_found[rows]], rows[is_true[rows]]) for rows in table.groupby("frame").indices.values()]

    result = {}
    for radius in sorted(cfg.distances_um):
        errors: list[float] = []
        hit = np.zeros(len(table), bool)
        for found, true in frames:
            errors.extend(matched_distances(points[found[kept[found]]], points[true], radius))
            hit[found] = hits(points[found], score[found], points[true], radius)
        result[f"precision_{radius:g}um"] = len(errors) / max((is_found & kept).sum(), 1)
        result[f"recall_{radius:g}um"] = len(errors) / max(is_true.sum(), 1)
        result[f"ap_{radius:g}um"] = average_precision(hit[is_found], score[is_found], is_true.sum())
    # The pairs within the largest distance, so that the long trails count too.
    return {"position_error_um": float(np.mean(errors)) if errors else float("nan")} | result
