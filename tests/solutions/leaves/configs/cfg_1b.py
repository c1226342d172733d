import os

import configs.cfg_1a

cfg = configs.cfg_1a.cfg

cfg.name = os.path.basename(__file__).split(".")[0]
cfg.output_dir = f"weights/{cfg.name}"
cfg.test_df = cfg.data_dir + "test.csv"
cfg.create_submission = True
cfg.save_first_batch = True
cfg.train_val = True
cfg.pre_train_val = "tr"
