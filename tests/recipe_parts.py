"""A recipe's plug-ins, built in the test's own process."""

from importlib import import_module

import torch
from torch.utils.data import default_collate

import foldwise as fw
from foldwise.store.prepare import prepare_data
from harness import ROOT


def configure(name, folder, **overrides):
    """The config, with its sample or its prepared data made. Run it with `folder` as the working folder."""
    cfg = fw.load_config(["-C", name], ROOT, {"disable_tqdm": True} | overrides)
    cfg.assets_dir = folder / "assets"
    prepare_data(cfg)
    return cfg


def dataset_of(cfg, df=None, mode="train", aug=None):
    df = fw.read_table(cfg.train_df, cfg.id_col) if df is None else df
    return import_module(cfg.dataset).CustomDataset(df, cfg, aug=aug, mode=mode)


def batch_of(cfg, dataset, rows=range(8)):
    collate = getattr(import_module(cfg.dataset), "val_collate_fn", default_collate)
    return collate([dataset[row] for row in rows])


def net_of(cfg, dataset):
    torch.manual_seed(0)
    return import_module(cfg.model).Net(cfg, dataset)


def gradients(net, batch):
    torch.manual_seed(0)
    net.zero_grad()
    net(batch)["loss"].backward()
    return {name: weight.grad.clone() for name, weight in net.named_parameters() if weight.grad is not None}
