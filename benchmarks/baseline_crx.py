"""Ridge regression on k-mer counts, on the folds that cfg_dna used: the baseline for the CRX data.

python benchmarks/baseline_crx.py crx_mpra.csv.gz input/crx.csv
"""

import argparse

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences")
    parser.add_argument("train_df")
    args = parser.parse_args()
    table = pd.read_csv(args.sequences).merge(pd.read_csv(args.train_df)[["id", "fold"]], on="id")
    other_strand = table["sequence"].str[::-1].str.translate(str.maketrans("ACGT", "TGCA"))
    kmers = CountVectorizer(analyzer="char", ngram_range=(1, 6), dtype=np.float64)
    counts = kmers.fit_transform(table["sequence"]) + kmers.transform(other_strand)
    for target in ("rho_log2", "polylinker_log2"):
        known = table[target].notna().to_numpy()
        truth = table[target][known]
        folds = PredefinedSplit(table["fold"][known])
        predicted = cross_val_predict(Ridge(alpha=8000), counts[known], truth, cv=folds)
        print(f"{target}: Spearman {spearmanr(predicted, truth).statistic:.3f}")


if __name__ == "__main__":
    main()
