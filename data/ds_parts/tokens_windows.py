"""A long document as overlapping windows of whole words."""

from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    words: range
    tagged: range  # those of them that it tags; the others are context


def split_into_windows(word_lengths: list[int], size: int, overlap: float) -> list[Window]:
    """Of at most `size` tokens. Of the words that two windows share, each tags the half that is nearer its middle."""
    offsets = np.cumsum([0, *word_lengths])
    windows = []
    start = tagged_from = 0
    while offsets[-1] - offsets[start] > size:
        end = int(np.searchsorted(offsets, offsets[start] + size, side="right")) - 1
        repeated = min(overlap * size, size - word_lengths[end])  # the next window must have room for a new word
        next_start = int(np.searchsorted(offsets, offsets[end] - repeated))
        tagged_to = (next_start + end + 1) // 2
        windows.append(Window(range(start, end), range(tagged_from, tagged_to)))
        start, tagged_from = next_start, tagged_to
    windows.append(Window(range(start, len(word_lengths)), range(tagged_from, len(word_lengths))))
    return windows
