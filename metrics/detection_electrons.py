"""Precision, recall and AP at several distances, and the position error, for the network and the centroid."""

import numpy as np
import pandas as pd

import foldwise as fw
from metric_parts.electrons_matching import average_precision, hits, matched_distances


def calc_metric(cfg: fw.Config, pp_out: pd.DataFrame, val_df: object, pre: str = "val") -> dict[str, float]:
    network = metrics_of(cfg, pp_out, "network")
    average_precisions = [value for name, value in network.items() if name.startswith("ap_")]
    metrics = {"score": float(np.mean(average_precisions)), **network}
    for name, value in metrics_of(cfg, pp_out, "centroid").items():
        metrics[f"centroid_{name}"] = value
    return metrics


def metrics_of(cfg: fw.Config, table: pd.DataFrame, source: str) -> dict[str, float]:
    points = table[["y", "x"]].to_numpy(float) * cfg.pixel_um
    score = table["score"].to_numpy()
    kept = table["kept"].to_numpy()
    is_found = (table["source"] == source).to_numpy()
    is_true = (table["source"] == "truth").to_numpy()
    rows_by_frame = table.groupby("frame").indices

    metrics = {"position_error_um": float("nan")}
    for radius in sorted(cfg.distances_um):
        errors: list[float] = []
        is_hit = np.zeros(len(table), bool)
        for rows in rows_by_frame.values():
            truth = points[rows[is_true[rows]]]
            found = rows[is_found[rows]]
            counted = found[kept[found]]
            errors.extend(matched_distances(points[counted], truth, radius))
            is_hit[found] = hits(points[found], score[found], truth, radius)
        metrics[f"precision_{radius:g}um"] = len(errors) / max((is_found & kept).sum(), 1)
        metrics[f"recall_{radius:g}um"] = len(errors) / max(is_true.sum(), 1)
        metrics[f"ap_{radius:g}um"] = average_precision(is_hit[is_found], score[is_found], is_true.sum())
    if errors:  # those within the largest distance, so that the long trails count too
        metrics["position_error_um"] = float(np.mean(errors))
    return metrics
