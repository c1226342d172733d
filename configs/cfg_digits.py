"""Handwritten digits, 8 x 8 pixels, from scikit-learn. The smallest whole recipe."""

from default_config import basic_cfg

cfg = basic_cfg

cfg.dataset = "ds_digits"
cfg.model = "mdl_digits"
cfg.post_process_pipeline = "pp_stock"
cfg.metric = "accuracy"

cfg.sample_data = "sample_digits"  # stands in until you set train_df
cfg.target_cols = ["label"]

cfg.epochs = 12
cfg.batch_size = 32
cfg.lr = 4e-3
cfg.weight_decay = 0.05
cfg.warmup = 1
cfg.clip_grad = 5.0

# Keys of our own, which the plug-ins read. They are flags too: --channels 64
cfg.classes = list(range(10))
cfg.channels = 32
cfg.dropout = 0.2
