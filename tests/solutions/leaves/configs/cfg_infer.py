from copy import deepcopy

import cfg_1b

cfg = deepcopy(cfg_1b.cfg)

cfg.name = "cfg_infer"
cfg.output_dir = "weights/cfg_infer"
cfg.train = False
cfg.val = False
cfg.train_val = False
cfg.lr = None
cfg.optimizer = ""
cfg.pretrained_weights = [f"published/fold{fold}.pth" for fold in range(3)]
