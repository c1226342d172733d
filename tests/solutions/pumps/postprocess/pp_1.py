import pandas as pd

from utils import get_logger


def post_process_pipeline(cfg, val_data, val_df):
    return pd.DataFrame({"pump": val_data["pump"], "broken": val_data["logits"].sigmoid()})


def to_submission(cfg, predictions):
    get_logger(cfg).info("thresholding at 0.5")
    return predictions.assign(action=["replace" if p > 0.5 else "keep" for p in predictions["broken"]])
