from typing import Any

import foldwise as fw

transformers = fw.import_extra("transformers", "text")


def load_pretrained(cfg: fw.Config) -> tuple[Any, Any]:
    """The tokenizer and the encoder's config. The run keeps a copy of both, to predict offline."""
    source = str(cfg.backbone)
    if cfg.use_assets:
        source = str(cfg.assets_dir)
    try:
        config = transformers.AutoConfig.from_pretrained(source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise fw.UsageError(f"Cannot load the backbone {source}: {str(error).splitlines()[0]}") from None
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers silently makes an empty one
        raise fw.UsageError(f"The backbone {source} has no tokenizer files.")
    if cfg.rank == 0 and not cfg.use_assets:
        config.save_pretrained(cfg.assets_dir)
        tokenizer.save_pretrained(cfg.assets_dir)
    return tokenizer, config
