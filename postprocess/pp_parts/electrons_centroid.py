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
    is_lit = charge > floor
    centres = pixels[is_lit] + 0.5
    charge = charge[is_lit]
    if not len(charge):
        return centres, charge
    cluster = linked_clusters(centres, link)
    if split:
        cluster = split_at_peaks(centres, charge, cluster, split)
    weights = charge.astype(float) ** power
    sums = np.column_stack([np.bincount(cluster, weights * axis) for axis in centres.T])
    return sums / np.bincount(cluster, weights)[:, None], np.bincount(cluster, charge)


def linked_clusters(centres: np.ndarray, link: float) -> np.ndarray:
    """Each pixel's cluster."""
    pairs = KDTree(centres).query_pairs(link, output_type="ndarray")
    graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(centres), len(centres)))
    _, cluster = connected_components(graph)
    return cluster


def split_at_peaks(centres: np.ndarray, charge: np.ndarray, cluster: np.ndarray, split: float) -> np.ndarray:
    """Each pixel's nearest peak in its own cluster."""
    places = np.column_stack([centres, cluster * 1e6])  # a third axis keeps the clusters from each other
    one, other = KDTree(places).query_pairs(split, output_type="ndarray").T
    dimmer = np.where(charge[one] < charge[other], one, other)
    peaks = np.delete(places, dimmer, axis=0)
    _, nearest = KDTree(peaks).query(places)
    return nearest
