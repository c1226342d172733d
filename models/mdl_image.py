from typing import Any

import numpy as np
import timm
from torch import Tensor, nn

import foldwise as fw
from mdl_parts.channels import by_channel
from mdl_parts.task_net import TaskNet


class Net(TaskNet):
    def __init__(self, cfg: fw.Config, dataset: Any) -> None:
        super().__init__(cfg, dataset.targets)
        self.backbone = build_backbone(cfg, dataset.height, dataset.width)
        self.head = nn.Linear(self.backbone.head_hidden_size, dataset.targets.n_outputs)
        self.pixel_mean = nn.Buffer(by_channel(self.backbone.pretrained_cfg["mean"], cfg.in_chans))
        self.pixel_std = nn.Buffer(by_channel(self.backbone.pretrained_cfg["std"], cfg.in_chans))

    def logits(self, images: Tensor) -> Tensor:
        features = self.backbone((images - self.pixel_mean) / self.pixel_std)
        return self.head(features).float()

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """The mean over the targets that are known."""
        return self.losses(logits, target).sum() / self.is_known(target).sum().clamp(min=1)

    def mixup_loss(self, images: Tensor, target: Tensor) -> Tensor:
        """Each image is mixed with the one before it in the batch."""
        share = float(np.random.beta(self.cfg.mixup, self.cfg.mixup))
        logits = self.logits(share * images + (1 - share) * images.roll(1, 0))
        return share * self.loss(logits, target) + (1 - share) * self.loss(logits, target.roll(1, 0))

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images = batch["input"]
        if self.training and self.cfg.mixup:
            return {"loss": self.mixup_loss(images, batch["target"])}
        logits = self.logits(images)
        if self.cfg.tta and not self.training:
            logits = (logits + self.logits(images.flip(-1))) / 2
        return {"loss": self.loss(logits, batch["target"]), "preds": self.predictions(logits)}


def build_backbone(cfg: fw.Config, height: int, width: int) -> Any:
    has_source = ":" in cfg.backbone  # as in hf-hub:owner/name
    if not has_source and not timm.is_model(cfg.backbone):
        raise fw.UsageError(f"timm has no backbone {cfg.backbone}. timm.list_models() names them all.")
    arguments = dict(cfg.backbone_args)
    if getattr(timm.get_pretrained_cfg(cfg.backbone), "fixed_input_size", False):
        arguments.setdefault("img_size", (height, width))
    pretrained = cfg.pretrained and not cfg.use_assets  # a finished run brings its own weights
    return timm.create_model(cfg.backbone, pretrained, num_classes=0, in_chans=cfg.in_chans, **arguments)
