"""Whether an agreement is more than chance explains."""

import numpy as np
import pandas as pd

from foldwise.store.leaks.hashing import combined

_FAR_BEYOND_CHANCE = 0.0001
_HINT_OF_ORDER = 0.02


def beyond_chance(hits: int, tries: int, chance: float, level: float) -> bool:
    """Whether so many hits, or more, are less likely than `level`."""
    if not hits:
        return False
    from scipy.special import bdtrc  # slow to import

    return bool(bdtrc(hits - 1, tries, chance) < level)


def labels_depend(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether the labels of the same rows, in their table's order, are kept, renamed or merged."""
    # Runs and trends make other data agree too. So go by rows so far apart that a neighbour's label tells nothing.
    while _depend(old[1:], new[:-1], _HINT_OF_ORDER) or _depend(old[1:], old[:-1], _HINT_OF_ORDER):
        old, new = old[::2], new[::2]
    return _depend(old, new, _FAR_BEYOND_CHANCE)


def is_sorted_by_class(labels: np.ndarray) -> bool:
    """Or made of two tables that are."""
    classes = len(pd.unique(labels))
    runs = 1 + np.count_nonzero(labels[1:] != labels[:-1])
    return bool(runs <= 2 * classes <= len(labels))


def _depend(old: np.ndarray, new: np.ndarray, level: float) -> bool:
    shares = [pd.Series(labels).value_counts(normalize=True) for labels in (old, new)]
    chance = min(1.0, (shares[0] * shares[1]).sum())
    are_kept = beyond_chance(int((old == new).sum()), len(old), chance, level)
    return are_kept or _log_bayes_factor(old, new) > -np.log(level)


def _log_bayes_factor(old: np.ndarray, new: np.ndarray) -> float:
    """For each old label having its own mix of new ones, against one mix for all (Dirichlet-multinomial).

    Unlike a chi-squared test, it holds with rare classes: by chance, a factor of k comes at most once in k times.
    """
    from scipy.special import gammaln  # slow to import

    new_codes = pd.factorize(new)[0]
    shares = np.bincount(new_codes)[new_codes] / len(new)
    _, first, counts = np.unique(combined([old, new]), return_index=True, return_counts=True)
    by_pair = gammaln(shares[first] + counts) - gammaln(shares[first])
    by_old = gammaln(1 + np.bincount(pd.factorize(old)[0]))
    return float(by_pair.sum() - by_old.sum() - np.log(shares).sum())
