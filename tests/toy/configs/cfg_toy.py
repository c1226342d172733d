"""A regression that trains in milliseconds, with switches for the things that go wrong."""

from types import SimpleNamespace

cfg = SimpleNamespace(
    dataset="ds_toy",
    model="mdl_toy",
    post_process_pipeline="pp_stock",
    metric="rmse",
    sample_data="sample_toy",
    id_col="id",
    target_cols=["y"],
    fold=0,
    seed=1,
    epochs=2,
    batch_size=4,
    optimizer="SGD",
    lr=0.05,
    trackers=None,
    noise=0.0,  # of the augmentation
    dropout=0.0,
    batchnorm=False,
    weighted=False,  # rows count by their column w, through batch_weight
    nan_ids=[""],
)
