import pandas as pd

from utils import set_pandas_display

set_pandas_display()


def post_process_pipeline(cfg, val_data, val_df):
    val_df[[f"pred_{name}" for name in cfg.classes]] = val_data.pop("logits").sigmoid_().cpu().numpy()
    return val_df


def create_submission(cfg, results, dataset, pre):
    sub = pd.DataFrame(results["logits"].sigmoid().numpy(), columns=cfg.classes)
    sub.insert(0, "image_id", dataset.df["image_id"].values)
    sub.to_csv(f"{cfg.output_dir}/fold{cfg.fold}/submission_seed{cfg.seed}.csv", index=False)
