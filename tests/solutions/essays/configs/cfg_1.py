from default_config import basic_cfg

cfg = basic_cfg

cfg.dataset = "ds_1"
cfg.model = "mdl_1"
cfg.metric = "sentence_error"
cfg.metric_mode = "minimize"
cfg.train_df = "input/train.csv"

cfg.epochs = 3
cfg.optimizer = "SGD"
cfg.sgd_momentum = 0
cfg.lr = 0.3
cfg.batch_size = 2
cfg.grad_accumulation = 2.0
cfg.drop_last = False
