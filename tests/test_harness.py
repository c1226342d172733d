"""The comparison that every bit-for-bit test rests on."""

import math

import pytest
import torch

from harness import largest_difference


@pytest.mark.parametrize("spoiled", ["first", "second"])
def test_a_nan_anywhere_is_an_infinite_difference(spoiled):
    clean = {"first": torch.zeros(2), "second": torch.zeros(2)}
    with_nan = clean | {spoiled: torch.tensor([0, math.nan])}
    assert largest_difference(clean, with_nan) == math.inf
    assert largest_difference(with_nan, with_nan) == math.inf


def test_the_largest_difference_is_over_all_tensors():
    one = {"first": torch.tensor([1.0, 2.0]), "second": torch.tensor(3)}
    assert largest_difference(one, {"first": torch.tensor([1.5, 2.0]), "second": torch.tensor(5)}) == 2
