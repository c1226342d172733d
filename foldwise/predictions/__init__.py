"""What a model predicts and how it is judged: folds' rows, predictions, metrics and submissions."""
