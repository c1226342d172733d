import torch
from torch import Tensor, nn

import foldwise as fw


class Pooling(nn.Module):
    """One vector from a transformer's tokens: their mean, or a mean by learned attention."""

    def __init__(self, kind: str, width: int) -> None:
        super().__init__()
        if kind not in ("mean", "attention"):
            raise fw.UsageError(f"pooling is {kind!r}, and must be mean or attention.")
        self.attention = None
        if kind == "attention":
            self.attention = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1, bias=False))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        scores = torch.where(mask.bool(), 0.0, torch.finfo(torch.float32).min)
        if self.attention:
            scores = scores + self.attention(tokens).squeeze(2)
        return (tokens * scores.softmax(dim=1).unsqueeze(2)).sum(dim=1)
