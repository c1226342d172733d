import numpy as np
from metrics.ranking import auc


def calc_metric(cfg, pp_out, val_df, pre="val"):
    scores = {name: auc(val_df[name].values, pp_out[f"pred_{name}"].values) for name in cfg.classes}
    if hasattr(cfg, "neptune_run"):
        for name, score in scores.items():
            cfg.neptune_run[f"{pre}/auc_{name}/"].log(score, step=cfg.curr_step)
    return np.mean(list(scores.values()))
