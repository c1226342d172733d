"""A sparse convolutional network. Each lit pixel proposes one entry point, with a confidence."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

import foldwise as fw

REACH = 5.0  # in pixels: an electron with no proposal this near was lost to the threshold or the cap


def neighbours(pixels: Tensor, frame: Tensor, size: int, window: int) -> Tensor:
    """For each pixel, the rows of the window x window pixels around it. A dark one gets the row after the last."""
    side, reach = size + window, window // 2
    place = (frame * side + pixels[:, 0] + reach) * side + pixels[:, 1] + reach
    rows = place.new_full((int(frame.max() + 1) * side * side if len(frame) else 0,), len(place))
    rows[place] = torch.arange(len(place), device=place.device)
    steps = torch.arange(-reach, reach + 1, device=place.device)
    return rows[place[:, None] + (steps[:, None] * side + steps).flatten()]


def gather(features: Tensor, rows: Tensor) -> Tensor:
    """(pixels, channels) to (pixels, neighbours x channels). A linear layer on that is a convolution."""
    padded = F.pad(features, (0, 0, 0, 1))
    return padded.index_select(0, rows.flatten()).view(len(rows), rows.shape[1] * features.shape[1])


class Block(nn.Module):
    """A residual 3 x 3 convolution over the lit pixels only."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.tell = nn.Linear(width, width // 8)
        self.mix = nn.Sequential(nn.Linear(width + 9 * (width // 8), width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        own = self.norm(x)
        return x + self.mix(torch.cat([own, gather(self.tell(own), rows)], dim=1))


class Net(nn.Module):
    def __init__(self, cfg: fw.Config) -> None:
        super().__init__()
        if cfg.window % 2 != 1:
            raise fw.UsageError(f"window must be odd, not {cfg.window}.")
        self.cfg = cfg
        self.stem = nn.Sequential(nn.Linear(2 * cfg.window**2, cfg.width), nn.SiLU())
        self.blocks = nn.ModuleList(Block(cfg.width) for _ in range(cfg.depth))
        self.head = nn.Linear(cfg.width, 3)

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        cfg, counts = self.cfg, [len(pixels) for pixels in batch["pixels"]]
        pixels, sigmas = torch.cat(batch["pixels"]), torch.cat(batch["charge"]) / cfg.noise_kev
        frame = torch.repeat_interleave(torch.tensor(counts, device=pixels.device))

        charge = torch.stack([sigmas / 30, sigmas.log1p() / 3], dim=1)
        x = self.stem(gather(charge, neighbours(pixels, frame, cfg.frame_size, cfg.window)))
        adjacent = neighbours(pixels, frame, cfg.frame_size, 3)
        for block in self.blocks:
            x = block(x, adjacent)
        out = self.head(x).float()
        points, logits = pixels + 0.5 + out[:, :2], out[:, 2]

        output: dict[str, Any] = self.losses(points, logits, counts, batch["points"]) if "points" in batch else {}
        if not self.training:
            least = min(0.01, cfg.min_confidence)  # AP needs the doubtful points too
            frames = list(zip(points.split(counts), logits.sigmoid().split(counts), strict=True))
            output["found"] = [found[confidence >= least] for found, confidence in frames]
            output["confidence"] = [confidence[confidence >= least] for _, confidence in frames]
            output |= batch
        return output

    def losses(self, points: Tensor, logits: Tensor, counts: list[int], truth: list[Tensor]) -> dict[str, Tensor]:
        """Each electron is given to one pixel and the others learn to keep quiet, so no duplicates need removing."""
        detection, position = [], []
        for found, logit, true in zip(points.split(counts), logits.split(counts), truth, strict=True):
            electron, pixel = self.assign(found, logit, true)
            chosen = torch.zeros_like(logit).index_fill(0, pixel, 1)
            detection.append(F.binary_cross_entropy_with_logits(logit, chosen, reduction="sum"))
            position.append((found[pixel] - true[electron]).norm(dim=1).sum())
        electrons = max(sum(map(len, truth)), 1)
        loss_detection, loss_position = (torch.stack(part).sum() / electrons for part in (detection, position))
        return {
            "loss": loss_detection + self.cfg.position_weight * loss_position,
            "loss_detection": loss_detection,
            "loss_position": loss_position,
            "batch_weight": logits.new_tensor(electrons),
        }

    @torch.no_grad()
    def assign(self, found: Tensor, logit: Tensor, true: Tensor) -> Tensor:
        """Pair electrons one to one with confident proposals near them. Returns the rows of both, (2, pairs)."""
        distances = torch.cdist(true, found, compute_mode="donot_use_mm_for_euclid_dist")
        near = distances < REACH
        cost = torch.where(near, (distances - REACH) * self.cfg.match_distance_cost - logit.sigmoid(), 0)
        pairs = torch.from_numpy(np.stack(linear_sum_assignment(cost.nan_to_num().cpu().numpy()))).to(found.device)
        return pairs[:, near[pairs[0], pairs[1]]]
