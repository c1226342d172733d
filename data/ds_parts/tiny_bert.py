"""An untrained encoder that stands in for a download in the samples."""

from pathlib import Path

import foldwise as fw


def write_tiny_bert(folder: Path, words: list[str]) -> None:
    transformers = fw.import_extra("transformers", "text")
    transformers.logging.disable_progress_bar()
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
    )
    transformers.BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
