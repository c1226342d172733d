"""Search the classical centroid's settings on the validation frames of cfg_electrons.

    python benchmarks/tune_centroid_electrons.py -C cfg_electrons --simulate --val_frames 100

Splitting trails lowers the error of the matched points by adding false ones, and dropping clusters can lower it by
missing electrons. So the best setting is shown for each of several precisions, among those with a good recall.
"""

from itertools import product

import numpy as np
import pandas as pd
from tqdm import tqdm

from foldwise import Config, load_config, read_tables
from foldwise.store.prepare import prepare_data

GRID = {"floor": [0, 1.2, 1.6, 2.2], "link": [1, 1.5], "split": [0, 2, 2.5, 3, 3.5, 4], "power": [0, 0.3, 0.6, 1]}
MIN_KEV = [2, 4]
MIN_PRECISIONS = [0.9, 0.95, 0.98, 0.99, 0.995]
RECALL_SLACK = 0.02


def main() -> None:
    cfg = load_config()  # puts the plug-ins on the path
    from ds_electrons import CustomDataset
    from pp_parts.electrons_centroid import centroids

    prepare_data(cfg)
    frames = list(CustomDataset(read_tables(cfg).val, cfg, mode="val"))
    truth = [frame["points"].numpy() for frame in frames]

    rows = []
    for values in tqdm(list(product(*GRID.values())), disable=None):
        settings = dict(zip(GRID, values, strict=True))
        clusters = [centroids(frame["pixels"].numpy(), frame["charge"].numpy(), **settings) for frame in frames]
        for min_kev in MIN_KEV:
            found = [points[total >= min_kev] for points, total in clusters]
            rows.append({**settings, "centroid_min_kev": min_kev, **score(cfg, found, truth)})

    table = pd.DataFrame(rows).sort_values("error_um")
    table = table[table["recall"] >= table["recall"].max() - RECALL_SLACK]
    best = {least: table[table["precision"] >= least].head(1) for least in MIN_PRECISIONS}
    print(pd.concat(best, names=["least precision", None]).droplevel(1).round(4).to_string())


def score(cfg: Config, found: list[np.ndarray], truth: list[np.ndarray]) -> dict[str, float]:
    """`found` and `truth` have the points of each frame."""
    from metric_parts.electrons_matching import matched_distances

    radius = max(cfg.distances_um) / cfg.pixel_um
    errors = []
    for found_points, true_points in zip(found, truth, strict=True):
        errors.extend(matched_distances(found_points, true_points, radius))
    n_found = sum(len(points) for points in found)
    n_true = sum(len(points) for points in truth)
    return {
        "error_um": np.mean(errors) * cfg.pixel_um,
        "precision": len(errors) / max(n_found, 1),
        "recall": len(errors) / max(n_true, 1),
    }


if __name__ == "__main__":
    main()
