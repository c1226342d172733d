from typing import Any

import timm
from torch import Tensor, nn

import foldwise as fw
from mdl_parts.channels import by_channel
from mdl_parts.mask_net import MaskNet


class Net(MaskNet):
    def __init__(self, cfg: fw.Config, dataset: Any) -> None:
        super().__init__(cfg, dataset, levels=len(cfg.decoder_channels))
        self.unet = build_unet(cfg, self.tile_size, self.n_outputs)
        trained_on = self.unet.encoder.model.pretrained_cfg
        self.pixel_mean = nn.Buffer(by_channel(trained_on["mean"], cfg.in_chans))
        self.pixel_std = nn.Buffer(by_channel(trained_on["std"], cfg.in_chans))

    def logits(self, tiles: Tensor) -> Tensor:
        return self.unet((tiles - self.pixel_mean) / self.pixel_std).float()


def build_unet(cfg: fw.Config, tile_size: list[int], n_outputs: int) -> Any:
    has_source = ":" in cfg.backbone  # as in hf-hub:owner/name
    if not has_source and not timm.is_model(cfg.backbone):
        raise fw.UsageError(f"timm has no backbone {cfg.backbone}. timm.list_models() names them all.")
    arguments = dict(cfg.backbone_args)
    if getattr(timm.get_pretrained_cfg(cfg.backbone), "fixed_input_size", False):
        arguments.setdefault("img_size", tuple(tile_size))
    weights = None  # even False would download them
    if cfg.pretrained and not cfg.use_assets:  # a finished run brings its own
        weights = True

    smp = fw.import_extra("segmentation_models_pytorch", "segment")
    try:
        return smp.Unet(
            f"tu-{cfg.backbone}",
            encoder_depth=len(cfg.decoder_channels),
            encoder_weights=weights,
            decoder_channels=cfg.decoder_channels,
            in_channels=cfg.in_chans,
            classes=n_outputs,
            **arguments,
        )
    except ValueError as error:  # a plain vision transformer, say, which has one resolution throughout
        raise fw.UsageError(f"No U-Net can be built on {cfg.backbone}: {error}") from None
