"""Compare the points found in a frame with the true ones. Points are arrays of shape (n, 2)."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist


def matched_distances(found: np.ndarray, truth: np.ndarray, radius: float) -> np.ndarray:
    """Pair points one to one for the least total distance, a miss costing `radius`. Returns the pairs' distances."""
    distances = cdist(found, truth)
    paired = distances[linear_sum_assignment(np.minimum(distances, radius))]
    return paired[paired < radius]


def hits(found: np.ndarray, confidence: np.ndarray, truth: np.ndarray, radius: float) -> np.ndarray:
    """Which points are right when each, the most confident first, takes the nearest free true point, as in COCO."""
    distances = cdist(found, truth)
    point, target = np.nonzero(distances < radius)
    order = np.lexsort((distances[point, target], point, -confidence[point]))
    hit = np.zeros(len(found), bool)
    taken = np.zeros(len(truth), bool)
    for i, j in zip(point[order].tolist(), target[order].tolist(), strict=True):
        if not hit[i] and not taken[j]:
            hit[i] = True
            taken[j] = True
    return hit


def average_precision(hit: np.ndarray, confidence: np.ndarray, n_true: int) -> float:
    """The mean, over the true points, of the precision at which each is found (0 if never). Not interpolated."""
    ranked = np.sort(-confidence)
    ranked_hits = np.sort(-confidence[hit])
    precision = ranked_hits.searchsorted(ranked_hits, "right") / ranked.searchsorted(ranked_hits, "right")
    return float(precision.sum() / max(n_true, 1))
