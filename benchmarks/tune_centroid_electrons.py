"""Search the classical centroid's settings on the validation frames of cfg_electrons.

    python benchmarks/tune_centroid_electrons.py -C cfg_electrons --simulate --val_frames 100

Splitting trails lowers the error of the matched points by adding false ones, and dropping clusters can lower it by
missing electrons. So the best setting is shown for each of several precisions, among those with a good recall.
"""

from itertools import product

import numpy as np
import pandas as pd
from tqdm import tqdm

from foldwise.config.loading import load_config
from foldwise.config.prepare import prepare_data
from foldwise.predictions.splits import read_tables

GRID = {"floor": [0, 1.2, 1.6, 2.2], "link": [1, 1.5], "split": [0, 2, 2.5, 3, 3.5, 4], "power": [0, 0.3, 0.6, 1]}
MIN_KEV = [2, 4]
RECALL_SLACK = 0.02


def main() -> None:
    cfg = load_config()  # puts the plug-ins on the path
    from centroid_electrons import centroids
    from ds_electrons import CustomDataset
    from matching_electrons import matched_distances

    prepare_data(cfg)
    dataset = CustomDataset(read_tables(cfg).val, cfg, mode="val")
    frames = [[frame[key].numpy() for key in ("pixels", "charge", "points")] for frame in dataset]
    truth = [points for _, _, points in frames]
    radius = max(cfg.distances_um) / cfg.pixel_um

    rows = []
    for values in tqdm(list(product(*GRID.values())), disable=None):
        settings = dict(zip(GRID, values, strict=True))
        clusters = [centroids(pixels, charge, **settings) for pixels, charge, _ in frames]
        for least in MIN_KEV:
            found = [points[total >= least] for points, total in clusters]
            errors = np.concatenate([matched_distances(*pair, radius) for pair in zip(found, truth, strict=True)])
            precision, recall = (len(errors) / max(sum(map(len, points)), 1) for points in (found, truth))
            figures = {"error_um": errors.mean() * cfg.pixel_um, "precision": precision, "recall": recall}
            rows.append(settings | {"centroid_min_kev": least} | figures)

    table = pd.DataFrame(rows).sort_values("error_um")
    table = table[table["recall"] >= table["recall"].max() - RECALL_SLACK]
    best = {least: table[table["precision"] >= least].head(1) for least in (0.9, 0.95, 0.98, 0.99, 0.995)}
    print(pd.concat(best, names=["least precision", None]).droplevel(1).round(4).to_string())


if __name__ == "__main__":
    main()
