import numpy as np
import torch
from torch import Tensor, nn


class TargetScale(nn.Module):
    """Lets a model learn standardised targets and predict in their own units. The checkpoint keeps the scale."""

    def __init__(self, training_targets: np.ndarray) -> None:
        super().__init__()
        targets = torch.tensor(training_targets)
        mean = targets.nanmean(dim=0)
        std = (targets - mean).square().nanmean(dim=0).sqrt()
        self.mean = nn.Buffer(mean.nan_to_num())
        self.std = nn.Buffer(torch.where(std > 0, std, 1.0))

    def errors(self, standardised: Tensor, targets: Tensor) -> Tensor:
        """In standard deviations, and zero where the target is missing."""
        return torch.where(targets.isnan(), 0.0, standardised - (targets - self.mean) / self.std)

    def forward(self, standardised: Tensor) -> Tensor:
        return standardised * self.std + self.mean
