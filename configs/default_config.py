"""What all your configs share. `python train.py --help` lists the engine's options; any other key is your own."""

import foldwise as fw

basic_cfg = fw.Config()
basic_cfg.id_col = "id"
basic_cfg.optimizer = "AdamW_plus"
