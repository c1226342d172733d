"""The micro-batch is the unit of randomness.

Each generator is reseeded from (seed, epoch, micro-batch, purpose) before a fetch and before a forward pass. So it
does not matter which rank or worker handles a micro-batch, and resuming needs no generator's state.
"""

import hashlib
import random
import struct
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


def set_seed(seed: int = 1234) -> None:
    """Seed Python, numpy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _seeds(key: tuple[Any, ...]) -> tuple[int, ...]:
    # One for each library, since numpy and torch make the same stream from the same seed.
    return struct.unpack("8I", hashlib.blake2s(repr(key).encode()).digest())


def generator(*key: Any) -> np.random.Generator:
    return np.random.default_rng(_seeds(key))


def reseed(key: tuple[Any, ...], device: str = "cpu", augmentations: Iterable[Any] = ()) -> None:
    seeds = _seeds(key)
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    torch.default_generator.manual_seed(seeds[2])  # a hundred times quicker than torch.manual_seed
    if device != "cpu":
        torch.get_device_module(device).manual_seed(seeds[3])
    if cv2 := sys.modules.get("cv2"):
        cv2.setRNGSeed(seeds[4] >> 1)
    for position, augmentation in enumerate(augmentations):
        augmentation.set_random_seed((seeds[5] + position) % 2**32)


def own_generators(*owners: Any) -> list[Any]:
    """The augmentation objects that these hold which ignore the global seeds, as albumentations' do."""
    found: dict[int, Any] = {}
    for owner in owners:
        for value in getattr(owner, "__dict__", {}).values():
            members = list(value.values()) if isinstance(value, dict) and len(value) < 100 else [value]
            members = list(value[:100]) if isinstance(value, list | tuple) else members
            found |= {id(member): member for member in members if hasattr(type(member), "set_random_seed")}
    return list(found.values())
