"""Field maps from the force-microscope stacks of two tips, streamed from WebDataset shards."""

from default_config import basic_cfg

cfg = basic_cfg

cfg.dataset = "ds_afm"
cfg.model = "mdl_afm"
cfg.post_process_pipeline = "pp_afm"
cfg.metric = "mse_afm"
cfg.metric_mode = "min"
cfg.sample_data = "sample_afm"

# Data
cfg.shard_dir = None
cfg.shard_pattern = "*_{split}_*.tar*"  # {split} is train, val or test
cfg.tips = [0, 1]
cfg.n_slices = 10
cfg.shuffle_buffer = 256

# Augmentation. Lengths are in pixels, and strengths in standard deviations of a slice.
cfg.slice_shift = 0.1
cfg.rotate = True
cfg.reflect = True
cfg.crop = 48
cfg.background_gradient = 0.1
cfg.noise = 0.05
cfg.cutouts = 2
cfg.cutout_size = 6

# Model
cfg.widths = [16, 32, 48, 64]
cfg.components = ["field"]
cfg.component_scales = [0.01]  # a map's typical size, so that the network works with numbers near 1
cfg.component_weights = [1e4]  # of each MSE in the loss; 1 / scale ** 2 weighs components equally
cfg.channels_last = True

# Training
cfg.epochs = 160
cfg.batch_size = 8
cfg.optimizer = "AdamW"
cfg.lr = 3e-3
cfg.weight_decay = 0.05
cfg.schedule = "inverse_time"
cfg.lr_decay_rate = 1e-3
cfg.clip_grad = 1.0
cfg.ema_decay = 0.99

# Evaluation
cfg.monitor = "val_loss"
cfg.final_weights = "best"
cfg.report_best = 5
cfg.test = True
cfg.score_test = True
cfg.picture_batches = 2
cfg.predict_keys = ["picture_batches"]
