from typing import Any

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional as F

import foldwise as fw


class Net(nn.Module):
    pixel_mean: torch.Tensor
    pixel_std: torch.Tensor

    def __init__(self, cfg: fw.Config, dataset: Any) -> None:
        super().__init__()
        self.cfg = cfg
        if ":" not in cfg.backbone and not timm.is_model(cfg.backbone):
            raise fw.UsageError(f"timm has no backbone {cfg.backbone}. timm.list_models() names them all.")
        fixed_size = getattr(timm.get_pretrained_cfg(cfg.backbone), "fixed_input_size", False)
        arguments = ({"img_size": (dataset.height, dataset.width)} if fixed_size else {}) | cfg.backbone_args
        pretrained = cfg.pretrained and not cfg.use_assets  # a finished run brings its own weights
        backbone: Any = timm.create_model(cfg.backbone, pretrained, num_classes=0, in_chans=cfg.in_chans, **arguments)
        self.backbone, self.head = backbone, nn.Linear(backbone.head_hidden_size, dataset.targets.shape[1])

        for name in ("mean", "std"):
            values = torch.tensor(backbone.pretrained_cfg[name])
            self.register_buffer(
                f"pixel_{name}", (values if len(values) == cfg.in_chans else values.mean()).view(-1, 1, 1)
            )
        targets = torch.tensor(dataset.targets)  # regression learns standardised targets
        self.center = nn.Buffer(targets.nanmean(dim=0).nan_to_num())
        self.spread = nn.Buffer(((targets - self.center) ** 2).nanmean(dim=0).sqrt().nan_to_num().clamp(min=1e-6))

    def logits(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone((images - self.pixel_mean) / self.pixel_std)).float()

    def loss(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """The mean over the targets that are known."""
        known, target = ~target.isnan(), target.nan_to_num()
        if self.cfg.task == "multiclass":
            known = known[:, 0]
            losses = F.cross_entropy(logits, target, reduction="none", label_smoothing=self.cfg.label_smoothing)
        elif self.cfg.task == "multilabel":
            smoothed = target + (0.5 - target) * self.cfg.label_smoothing
            losses = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
        else:
            losses = (logits - (target - self.center) / self.spread) ** 2
        return torch.where(known, losses, 0).sum() / known.sum().clamp(min=1)

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        images, target = batch["input"], batch["target"]
        if self.training and self.cfg.mixup:
            share = float(np.random.beta(self.cfg.mixup, self.cfg.mixup))
            logits = self.logits(share * images + (1 - share) * images.roll(1, 0))
            return {"loss": share * self.loss(logits, target) + (1 - share) * self.loss(logits, target.roll(1, 0))}

        logits = self.logits(images)
        if self.cfg.tta and not self.training:
            logits = (logits + self.logits(images.flip(-1))) / 2
        if self.cfg.task == "regression":
            preds = logits * self.spread + self.center
        else:
            preds = logits.softmax(dim=1) if self.cfg.task == "multiclass" else logits.sigmoid()
        return {"loss": self.loss(logits, target), "preds": preds}
