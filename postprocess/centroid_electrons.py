"""The classical way to count electrons: join lit pixels into clusters, and take each one's centre of charge."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree


def centroids(
    pixels: np.ndarray, charge: np.ndarray, *, floor: float, link: float, split: float, power: float
) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the total charge of each cluster.

    Pixels with more than `floor` charge, and up to `link` pixels apart, form a cluster. With `split`, it is divided
    among its peaks, the pixels with no brighter one that near. A pixel weighs charge ** `power`.
    """
    centres, charge = pixels[charge > floor] + 0.5, charge[charge > floor]
    if not len(charge):
        return centres, charge
    pairs = KDTree(centres).query_pairs(link, output_type="ndarray")
    _, cluster = connected_components(coo_array((np.ones(len(pairs)), pairs.T), shape=(len(charge),) * 2))
    if split:
        apart = np.column_stack([centres, cluster * 1e6])  # a third axis keeps the clusters from each other
        a, b = KDTree(apart).query_pairs(split, output_type="ndarray").T
        peaks = np.delete(apart, np.where(charge[a] < charge[b], a, b), axis=0)
        _, cluster = KDTree(peaks).query(apart)
    weights = charge.astype(float) ** power
    sums = np.column_stack([np.bincount(cluster, weights * axis) for axis in centres.T])
    return sums / np.bincount(cluster, weights)[:, None], np.bincount(cluster, charge)
