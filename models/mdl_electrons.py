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
    reach = window // 2
    side = size + window  # a margin keeps a window from reaching into the next row or frame
    n_frames = 0
    if len(frame):
        n_frames = int(frame.max()) + 1
    place = (frame * side + pixels[:, 0] + reach) * side + pixels[:, 1] + reach
    row_at = place.new_full((n_frames * side * side,), len(place))
    row_at[place] = torch.arange(len(place), device=place.device)
    steps = torch.arange(-reach, reach + 1, device=place.device)
    offsets = (steps[:, None] * side + steps).flatten()
    return row_at[place[:, None] + offsets]


def gather(features: Tensor, rows: Tensor) -> Tensor:
    """(pixels, channels) to (pixels, neighbours x channels). A linear layer on that is a convolution."""
    padded = F.pad(features, (0, 0, 0, 1))
    return padded.index_select(0, rows.flatten()).view(len(rows), rows.shape[1] * features.shape[1])


class Block(nn.Module):
    """A residual 3 x 3 convolution over the lit pixels only."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.tell = nn.Linear(width, width // 8)  # the few channels that a pixel shows its neighbours
        self.mix = nn.Sequential(nn.Linear(width + 9 * (width // 8), width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        own = self.norm(x)
        around = gather(self.tell(own), rows)
        return x + self.mix(torch.cat([own, around], dim=1))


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
        counts = [len(pixels) for pixels in batch["pixels"]]
        points, logits = self.propose(torch.cat(batch["pixels"]), torch.cat(batch["charge"]), counts)
        output: dict[str, Any] = {}
        if "points" in batch:
            output.update(self.losses(points, logits, counts, batch["points"]))
        if self.training:
            return output

        threshold = min(0.01, self.cfg.min_confidence)  # AP needs the doubtful points too
        output["found"] = []
        output["confidence"] = []
        for found, confidence in zip(points.split(counts), logits.sigmoid().split(counts), strict=True):
            kept = confidence >= threshold
            output["found"].append(found[kept])
            output["confidence"].append(confidence[kept])
        return output | batch

    def propose(self, pixels: Tensor, charge: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
        """A point and a logit for each pixel of frames that have `counts` pixels."""
        cfg = self.cfg
        frame = torch.repeat_interleave(torch.tensor(counts, device=pixels.device))
        sigmas = charge / cfg.noise_kev
        features = torch.stack([sigmas / 30, sigmas.log1p() / 3], dim=1)
        x = self.stem(gather(features, neighbours(pixels, frame, cfg.frame_size, cfg.window)))
        adjacent = neighbours(pixels, frame, cfg.frame_size, 3)
        for block in self.blocks:
            x = block(x, adjacent)
        out = self.head(x).float()
        points = pixels + 0.5 + out[:, :2]
        return points, out[:, 2]

    def losses(self, points: Tensor, logits: Tensor, counts: list[int], truth: list[Tensor]) -> dict[str, Tensor]:
        """Each electron is given to one pixel and the others learn a low confidence, so there are no duplicates."""
        detection = []
        position = []
        for found, logit, true in zip(points.split(counts), logits.split(counts), truth, strict=True):
            electron, pixel = self.assign(found, logit, true)
            chosen = torch.zeros_like(logit).index_fill(0, pixel, 1)
            detection.append(F.binary_cross_entropy_with_logits(logit, chosen, reduction="sum"))
            position.append((found[pixel] - true[electron]).norm(dim=1).sum())
        n_electrons = max(sum(len(true) for true in truth), 1)
        loss_detection = torch.stack(detection).sum() / n_electrons
        loss_position = torch.stack(position).sum() / n_electrons
        return {
            "loss": loss_detection + self.cfg.position_weight * loss_position,
            "loss_detection": loss_detection,
            "loss_position": loss_position,
            "batch_weight": logits.new_tensor(n_electrons),
        }

    @torch.no_grad()
    def assign(self, found: Tensor, logit: Tensor, true: Tensor) -> Tensor:
        """Pair electrons one to one with confident proposals near them. Returns the rows of both, (2, pairs)."""
        distances = torch.cdist(true, found, compute_mode="donot_use_mm_for_euclid_dist")
        near = distances < REACH
        cost = (distances - REACH) * self.cfg.match_distance_cost - logit.sigmoid()
        cost = torch.where(near, cost, 0).nan_to_num()
        assignment = linear_sum_assignment(cost.cpu().numpy())
        pairs = torch.from_numpy(np.stack(assignment)).to(found.device)
        return pairs[:, near[pairs[0], pairs[1]]]
