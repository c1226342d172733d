import os

import albumentations as A
import numpy as np

from default_config import basic_cfg

cfg = basic_cfg

cfg.name = os.path.basename(__file__).split(".")[0]
cfg.output_dir = f"weights/{cfg.name}"
cfg.data_folder = cfg.data_dir + "images/"
cfg.train_df = cfg.data_dir + "train_folded.csv"

cfg.dataset = "ds_1"
cfg.model = "mdl_1"
cfg.post_process_pipeline = "pp_1"
cfg.metric = "metric_1"
cfg.classes = np.array(["rust", "scab"])

cfg.epochs = 1
cfg.lr = 0.05
cfg.batch_size = 8
cfg.tags = "baseline"

cfg.train_aug = A.Compose([A.RandomCrop(8, 8)])
cfg.val_aug = A.Compose([A.CenterCrop(8, 8)])
