from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import foldwise as fw
from pooling import Pooling
from target_scale import TargetScale

transformers = fw.import_extra("transformers", "text")


class Net(nn.Module):
    def __init__(self, cfg: fw.Config, dataset: Any) -> None:
        super().__init__()
        self.task, self.smoothing = cfg.task, cfg.label_smoothing
        self.backbone = load_backbone(cfg, dataset.backbone_config)
        width = self.backbone.config.hidden_size
        self.pool = Pooling(cfg.pooling, width)
        self.head = nn.Sequential(nn.Dropout(cfg.dropout), nn.Linear(width, dataset.n_outputs))
        if cfg.task == "regression":
            self.scale = TargetScale(dataset.targets)

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        tokens, target = batch["tokens"], batch["target"]
        hidden = self.backbone(**tokens).last_hidden_state
        logits = self.head(self.pool(hidden, tokens["attention_mask"])).float()

        # A missing target adds zero to the loss.
        if self.task == "classification":
            losses = F.cross_entropy(logits, target, reduction="none", label_smoothing=self.smoothing)
            return {"preds": logits.softmax(dim=1), "loss": losses.mean()}
        if self.task == "multilabel":
            smoothed = target.nan_to_num() * (1 - self.smoothing) + self.smoothing / 2
            loss = F.binary_cross_entropy_with_logits(logits, smoothed, weight=torch.isfinite(target).float())
            return {"preds": logits.sigmoid(), "loss": loss}
        return {"preds": self.scale(logits), "loss": self.scale.errors(logits, target).square().mean()}


def load_backbone(cfg: fw.Config, config: Any) -> Any:
    transformers.logging.disable_progress_bar()
    if cfg.use_assets:  # the run's checkpoint has the weights
        backbone = transformers.AutoModel.from_config(config)
    else:
        try:
            backbone = transformers.AutoModel.from_pretrained(cfg.backbone, config=config)
        except OSError as error:
            raise fw.UsageError(f"Cannot load the weights of {cfg.backbone}: {error}") from None
    if getattr(backbone, "pooler", None):
        backbone.pooler.requires_grad_(False)  # unused, and DDP would wait for its gradient
    if cfg.gradient_checkpointing:
        enable = getattr(backbone, "activation_checkpointing_enable", None) or backbone.gradient_checkpointing_enable
        enable({"use_reentrant": False})  # transformers 5 renamed the method
    return backbone.float().train()
