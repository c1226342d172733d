import pandas as pd


def create_submission(cfg, results, dataset, pre):
    sub = pd.DataFrame({"sentence_id": results["names"], "grade": results["preds"]})
    sub.to_csv(f"{pre}_submission.csv", index=False)
