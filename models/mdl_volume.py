from typing import Any

import torch
from torch import Tensor

import foldwise as fw
from mdl_parts.mask_net import MaskNet


class Net(MaskNet):
    def __init__(self, cfg: fw.Config, dataset: Any) -> None:
        levels = len(cfg.channels) - 1
        if levels < 2:
            raise fw.UsageError(f"channels is {cfg.channels}, but the U-Net needs at least three levels.")
        if cfg.norm not in ("instance", "batch"):
            raise fw.UsageError(f"norm is {cfg.norm!r}, and must be instance or batch.")
        super().__init__(cfg, dataset, levels)
        self.unet = fw.import_extra("monai.networks.nets", "volume").DynUNet(
            spatial_dims=3,
            in_channels=cfg.in_chans,
            out_channels=self.n_outputs,
            kernel_size=[3] * (levels + 1),
            strides=[1] + [2] * levels,
            upsample_kernel_size=[2] * levels,
            filters=cfg.channels,
            norm_name=(cfg.norm, {"affine": True}),
        )
        if cfg.channels_last:
            self.unet.to(memory_format=torch.channels_last_3d)

    def logits(self, tiles: Tensor) -> Tensor:
        return self.unet(tiles).float()

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        output = super().forward(batch)
        if not self.training:
            output["preds"] = list(map(as_in_the_file, output["preds"], batch["axes"], batch["flips"]))
        return output


def as_in_the_file(probabilities: Tensor, axes: Tensor, flips: Tensor) -> Tensor:
    """Undoes the dataset's turn to RAS."""
    return probabilities.permute(axes.argsort().tolist()).flip(flips.tolist())
