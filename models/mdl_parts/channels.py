"""A backbone's normalisation, for images with any number of channels."""

import torch
from torch import Tensor


def by_channel(values: tuple[float, ...], channels: int) -> Tensor:
    """A backbone's value for each channel, or their mean for images with another number of channels."""
    tensor = torch.tensor(values)
    if len(values) != channels:
        tensor = tensor.mean()
    return tensor.view(-1, 1, 1)
