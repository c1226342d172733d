"""Whether validation rows are among the rows of a record.

Ids such as UUIDs decide by themselves. Counters prove nothing, since other data counts from 0 too, and nor do equal
cells, since few columns give duplicates. Such rows are the same where they agree more than chance explains.
"""

import numpy as np
import pandas as pd

from foldwise.store.leaks.chance import beyond_chance, is_sorted_by_class, labels_depend
from foldwise.store.leaks.hashing import EMPTY, combined, hash_keys, hash_values, is_among
from foldwise.store.leaks.rows import Rows

_NO_EVIDENCE = 0.4  # the chance that other data would agree as well
_CHANCE_WITH_IDS = 0.01  # it must also be nearly all of the rows, or far more than chance gives
_CHANCE_WITHOUT_IDS = 0.001
_AGREEMENT = 0.8  # of the way from chance to all rows
_TIMES_CHANCE = 10
_TIMES_THE_DUPLICATES = 3
LARGE_SHARE = 0.25
_ROWS_FOR_CHANCE = 100_000
_KEY = "fold"  # a name that no recorded column has


def shared_rows(trained: Rows, val: Rows, *, ids_recur: bool, one_table: bool) -> np.ndarray:
    """For each row of `val`, which is `trained.alike(...)`, whether it is known to have been trained on.

    With `one_table`, the two are parts of one table, in which rows without ids are different rows.
    """
    found = np.zeros(len(val), dtype=bool)
    if not len(trained) or not len(val):
        return found
    names = list(val.columns)
    has_ids = trained.ids is not None and val.ids is not None
    if trained.ids is not None and val.ids is not None and not ids_recur:
        if val.ids_are_telling:
            found = is_among(val.ids, trained.ids) & (val.ids != EMPTY)
        else:
            found = _same_by_counter(trained, trained.ids, val, val.ids)
    if found.any() or not names:
        return found

    is_rest_of_table = one_table or trained.has_held_out(val)
    if ids_recur:
        return found if is_rest_of_table else _same_by_content(trained, val, names, with_ids=has_ids)
    if not has_ids and not is_rest_of_table and not _only_reuses_a_counter(trained, val):
        found = _same_by_content(trained, val, names)
    telling = [name for name in names if name in trained.telling]
    if telling and not found.any():  # numbered anew, or with other labels
        found = _same_by_content(trained, val, telling, least_share=LARGE_SHARE)
    return found


def equal_rows(trained: Rows, val: Rows) -> np.ndarray:
    """For each row of `val`, whether one was trained on with its id and cells. Enough where the data is the same."""
    found = is_among(val.hashes, trained.hashes)
    if val.ids is None:
        return found
    return found & (val.ids != EMPTY)


def shared_groups(trained: Rows, groups: pd.Series) -> np.ndarray:
    """For each of the validation rows' groups, whether it was trained on."""
    name = str(groups.name)
    if trained.group_col == name and trained.groups is not None:
        return is_among(hash_keys(groups), trained.groups)
    if name not in trained.columns:
        return np.zeros(len(groups), dtype=bool)
    # That run had no such group_col. Its record has the column all the same, in hashes so short that some collide.
    hashes = hash_values(groups)
    known = pd.unique(trained.columns[name])
    found = is_among(hashes, known) & (hashes != EMPTY)
    is_chance = not beyond_chance(len(pd.unique(hashes[found])), len(hashes), len(known) / 2**32, _CHANCE_WITHOUT_IDS)
    return found & (not is_chance)


def shares_ids(trained: Rows, val: Rows) -> bool:
    if trained.ids is None or val.ids is None:
        return False
    return bool(is_among(trained.ids, val.ids[val.ids != EMPTY]).any())


def _same_by_counter(trained: Rows, keys: np.ndarray, val: Rows, val_keys: np.ndarray) -> np.ndarray:
    """The keys may be those of other data, so the cells decide."""
    none = np.zeros(len(val), dtype=bool)
    names = list(val.columns)
    meets = is_among(keys, val_keys) & (keys != EMPTY)
    if not meets.any() or not names:
        return none

    pairs = _Pairs(trained, keys, val, val_keys, meets)
    if pairs.are_copies(names):
        return pairs.agreeing_val_rows(names)
    measured = pairs.agreeing_measurements([name for name in names if name in trained.telling])
    if measured:
        return pairs.agreeing_val_rows(measured)
    if trained.target in names and not trained.is_numbered_by_class and pairs.labels_follow(trained.target):
        return pairs.agreeing_val_rows([])
    return none


class _Pairs:
    """Trained rows, each with a validation row of the same key. Of several rows with one key, the best fits pair up."""

    def __init__(self, trained: Rows, keys: np.ndarray, val: Rows, val_keys: np.ndarray, meets: np.ndarray) -> None:
        self._numbered_by = trained.target if trained.is_numbered_by_class else None
        self._val = _frame(val, val_keys)
        self._met = _frame(trained.take(meets), keys[meets])
        self._val_sample = self._val.iloc[:: len(val) // _ROWS_FOR_CHANCE + 1]
        step = len(trained) // _ROWS_FOR_CHANCE + 1
        self._trained_sample = _frame(trained.take(np.arange(0, len(trained), step)), keys[::step])
        self._val_met = self._val[is_among(val_keys, keys[meets])]
        by_key = _counts_by_value(self._met, self._val_met, [_KEY])
        self._count = int(np.minimum(*by_key).sum())
        self._choices = np.multiply(*by_key).sum() / self._count  # the rows that one could pair up with
        self._counts: dict[tuple[str, ...], tuple[int, float]] = {}

    def agreeing_val_rows(self, names: list[str]) -> np.ndarray:
        return is_among(_hashes(self._val, [_KEY, *names]), _hashes(self._met, [_KEY, *names]))

    def are_copies(self, names: list[str]) -> bool:
        """All pairs agree in everything, or nearly all in each column."""
        agreeing, _ = self._agreeing_and_chance(names)
        if agreeing == self._count:
            return not self._agree_trivially(names)
        return all(self._nearly_all_agree(name) for name in names) and self._is_unlikely(names)

    def agreeing_measurements(self, telling: list[str]) -> list[str]:
        """All of these columns or most of them, if they show that at least some rows are the same."""
        if not telling or self._far_more_agree(telling):
            return telling
        agreeing = [name for name in telling if self._far_more_agree([name])]
        if len(agreeing) > len(telling) / 2 and self._far_more_agree(agreeing):
            return agreeing
        return []

    def labels_follow(self, target: str) -> bool:
        met = self._met.iloc[:: len(self._met) // _ROWS_FOR_CHANCE + 1]
        val = self._val_met[is_among(self._val_met[_KEY].to_numpy(), met[_KEY].to_numpy())]
        new = val.drop_duplicates(_KEY).set_index(_KEY)[target].loc[met[_KEY]]
        return labels_depend(met[target].to_numpy(), new.to_numpy())

    def _agree_trivially(self, names: list[str]) -> bool:
        """The pairs are all alike, with cells that other data would well have in their place."""
        cells = pd.unique(_hashes(self._met, names))
        if len(cells) > 1:
            return False
        sides = [_hashes(side, names) for side in (self._trained_sample, self._val_sample)]
        if all(is_sorted_by_class(side) for side in sides):
            return True
        return all((side == cells[0]).mean() ** self._count > _NO_EVIDENCE for side in sides)

    def _nearly_all_agree(self, name: str) -> bool:
        agreeing, chance = self._agreeing_and_chance([name])
        cells = self._trained_sample[name]
        chance = max(chance, (cells == cells.shift()).mean())  # in a sorted table, neighbours agree too
        if name == self._numbered_by:
            chance = 1.0
        return agreeing == self._count or agreeing / self._count > chance + _AGREEMENT * (1 - chance)

    def _far_more_agree(self, names: list[str]) -> bool:
        agreeing, chance = self._agreeing_and_chance(names)
        return agreeing > _TIMES_CHANCE * chance * self._count and self._is_unlikely(names)

    def _is_unlikely(self, names: list[str]) -> bool:
        agreeing, chance = self._agreeing_and_chance(names)
        return beyond_chance(agreeing, self._count, chance, _CHANCE_WITH_IDS)

    def _agreeing_and_chance(self, names: list[str]) -> tuple[int, float]:
        """How many pairs agree, and how likely one is to, judging by rows of different keys."""
        if tuple(names) not in self._counts:
            keyed = [_KEY, *names]
            agreeing = int(np.minimum(*_counts_by_value(self._met, self._val_met, keyed)).sum())
            pairs = len(self._trained_sample) * len(self._val_sample) - self._equal_pairs([_KEY])
            chance = 1.0
            if pairs:
                chance = (self._equal_pairs(names) - self._equal_pairs(keyed)) / pairs
            self._counts[tuple(names)] = agreeing, 1 - (1 - chance) ** self._choices
        return self._counts[tuple(names)]

    def _equal_pairs(self, names: list[str]) -> int:
        return int(np.multiply(*_counts_by_value(self._trained_sample, self._val_sample, names)).sum())


def _counts_by_value(one: pd.DataFrame, other: pd.DataFrame, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """For each combination of values in these columns, its rows in one table and in the other."""
    codes, distinct = pd.factorize(np.concatenate([_hashes(one, names), _hashes(other, names)]))
    in_one = np.bincount(codes[: len(one)], minlength=len(distinct))
    return in_one, np.bincount(codes[len(one) :], minlength=len(distinct))


def _frame(rows: Rows, keys: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(rows.columns | {_KEY: keys}, copy=False)


def _hashes(frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    return combined([frame[name].to_numpy() for name in names])


def _only_reuses_a_counter(trained: Rows, val: Rows) -> bool:
    """Without id_col a column may still count the rows. Other data then agrees in it, and by chance in a label."""
    for counter in trained.counters:
        if counter in val.columns:
            same = _same_by_counter(trained, trained.columns[counter], val, val.columns[counter])
            return not same.any()
    return False


def _same_by_content(
    trained: Rows, val: Rows, names: list[str], *, with_ids: bool = False, least_share: float = 0
) -> np.ndarray:
    """Only if they are many more than the duplicates that each side has in itself."""
    known = _content(trained, names, with_ids)
    asked = _content(val, names, with_ids)
    found = is_among(asked, known)
    if not found.any():
        return found

    counted = found
    if val.has_columns_of(trained) and len(names) == len(val.columns) and (with_ids or val.ids is None):
        counted = found[val.hashes < np.uint64(trained.limit)]  # the others cannot be in the sample
    else:
        least_share *= trained.share_kept
    duplicates = max(_share_of_duplicates(known), _share_of_duplicates(asked), 1 / (len(known) + 1))
    explained = min(_TIMES_THE_DUPLICATES * duplicates, duplicates + LARGE_SHARE * (1 - duplicates))
    is_leak = beyond_chance(int(counted.sum()), len(counted), max(explained, least_share), _CHANCE_WITHOUT_IDS)
    return found & is_leak


def _content(rows: Rows, names: list[str], with_ids: bool) -> np.ndarray:
    columns = [rows.columns[name] for name in names]
    if with_ids and rows.ids is not None:
        columns.append(rows.ids)
    return combined(columns)


def _share_of_duplicates(hashes: np.ndarray) -> float:
    return float(pd.Series(hashes).duplicated(keep=False).mean())
