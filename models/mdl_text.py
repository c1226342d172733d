from typing import Any

from torch import Tensor, nn

import foldwise as fw
from mdl_parts.pooling import Pooling
from mdl_parts.task_net import TaskNet

transformers = fw.import_extra("transformers", "text")


class Net(TaskNet):
    def __init__(self, cfg: fw.Config, dataset: Any) -> None:
        super().__init__(cfg, dataset.targets)
        self.backbone = load_backbone(cfg, dataset.backbone_config)
        width = self.backbone.config.hidden_size
        self.pool = Pooling(cfg.pooling, width)
        self.head = nn.Sequential(nn.Dropout(cfg.dropout), nn.Linear(width, dataset.targets.n_outputs))

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        tokens = batch["tokens"]
        hidden = self.backbone(**tokens).last_hidden_state
        logits = self.head(self.pool(hidden, tokens["attention_mask"])).float()
        return {"preds": self.predictions(logits), "loss": self.losses(logits, batch["target"]).mean()}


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
