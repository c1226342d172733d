def auc(labels, preds):
    return (preds[labels == 1][:, None] > preds[labels == 0]).mean()
