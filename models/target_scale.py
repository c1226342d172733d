import torch
from torch import Tensor, nn


class TargetScale(nn.Module):
    """Lets a model learn standardised targets and predict in their own units. The checkpoint keeps the scale."""

    mean: Tensor
    std: Tensor

    def __init__(self, targets: Tensor) -> None:
        super().__init__()
        mean = targets.nanmean(dim=0)
        std = (targets - mean).square().nanmean(dim=0).sqrt()
        self.register_buffer("mean", mean.nan_to_num())
        self.register_buffer("std", torch.where(std > 0, std, 1.0))

    def errors(self, standardised: Tensor, targets: Tensor) -> Tensor:
        """In standard deviations, and zero where the target is missing."""
        return torch.where(targets.isnan(), 0.0, standardised - (targets - self.mean) / self.std)

    def forward(self, standardised: Tensor) -> Tensor:
        return standardised * self.std + self.mean
