"""Logistic regression on the scaled expression, on the folds that cfg_cells used: the baseline for the pbmc data.

python benchmarks/baseline_pbmc.py 10x_pbmc68k_reduced.h5ad input/pbmc.csv
"""

import argparse

import anndata
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("h5ad")
    parser.add_argument("train_df")
    args = parser.parse_args()
    table = pd.read_csv(args.train_df)
    expression = anndata.read_h5ad(args.h5ad)[table["id"]].X.toarray()
    for task in ("bulk_labels", "louvain", "phase"):
        model = LogisticRegression(max_iter=1000)
        predicted = cross_val_predict(model, expression, table[task], cv=PredefinedSplit(table["fold"]))
        print(f"{task}: accuracy {(predicted == table[task]).mean():.3f}")


if __name__ == "__main__":
    main()
