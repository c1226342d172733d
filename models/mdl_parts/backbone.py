from typing import Any

import foldwise as fw

transformers = fw.import_extra("transformers", "text")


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
