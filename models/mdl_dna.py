from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import foldwise as fw
from mdl_parts.target_scale import TargetScale


class Inception(nn.Module):
    """Convolutions of several widths, side by side."""

    def __init__(self, inputs: int, channels: int, sizes: list[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv1d(inputs, channels, size, padding="same", bias=False) for size in sizes)
        self.norm = nn.BatchNorm1d(channels * len(sizes))
        nn.init.constant_(self.norm.bias, -1.0)  # a motif is rare, so start with few matches

    def forward(self, x: Tensor) -> Tensor:
        branches = [branch(x) for branch in self.branches]
        return self.norm(torch.cat(branches, dim=1)).relu()


class KmerPath(nn.Module):
    """A linear model on the counts of k-mers and the three shorter sizes. Products of one-hot bases count them."""

    def __init__(self, k: int, outputs: int) -> None:
        super().__init__()
        self.k = k
        self.sizes = range(max(1, k - 3), k + 1)
        self.weight = nn.Parameter(torch.zeros(outputs, sum(4**size for size in self.sizes)))

    @property
    def coefficients(self) -> Tensor:
        return self.weight / 100  # thousands of them add up, so they take smaller steps than the rest

    def count(self, bases: Tensor) -> Tensor:
        """How often each k-mer occurs, in alphabetical order."""
        shifted = bases.unfold(2, self.k, 1).unbind(3)
        first_half = one_hot_words(shifted[: self.k // 2])
        second_half = one_hot_words(shifted[self.k // 2 :])
        return (first_half @ second_half.mT).flatten(1)

    def forward(self, bases: Tensor) -> Tensor:
        counts = self.count(bases)
        counts = counts - counts.mean(dim=1, keepdim=True)
        by_size = [counts.unflatten(1, (4**size, -1)).sum(dim=2) for size in self.sizes]  # k-mers by how they start
        return F.linear(torch.cat(by_size, dim=1), self.coefficients)


def one_hot_words(letters: Sequence[Tensor]) -> Tensor:
    """From n one-hot bases at each position, the word that they spell: (batch, 4 ** n, positions)."""
    word = letters[0]
    for base in letters[1:]:
        word = (word.unsqueeze(2) * base.unsqueeze(1)).flatten(1, 2)
    return word


class Net(nn.Module):
    def __init__(self, cfg: fw.Config, dataset: Any) -> None:
        super().__init__()
        check_settings(cfg)
        self.cfg = cfg
        n_outputs = dataset.targets.shape[1]

        self.backbone = nn.ModuleList()
        channels = 4
        n_features = 0
        for sizes in cfg.kernel_sizes:
            self.backbone.append(Inception(channels, cfg.branch_channels, sizes))
            channels = cfg.branch_channels * len(sizes)
            n_features += channels
        self.neck = nn.Sequential(nn.BatchNorm1d(n_features, affine=False), nn.Dropout(cfg.dropout))

        head_outputs = [n_outputs]
        if cfg.separate_heads:
            head_outputs = [1] * n_outputs
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(n_features, cfg.head_size), nn.GELU(), nn.Linear(cfg.head_size, size))
            for size in head_outputs
        )
        self.kmers = None
        if cfg.kmer_size:
            self.kmers = KmerPath(cfg.kmer_size, n_outputs)
        self.scale = TargetScale(dataset.targets)

    def paths(self, bases: Tensor) -> Tensor:
        """The standardised outputs of each path: (paths, batch, outputs)."""
        x = bases
        means = []
        for depth, block in enumerate(self.backbone):
            if depth > 0:
                x = F.max_pool1d(x, self.cfg.pool_size, ceil_mode=True)
            x = block(x)
            means.append(x.float().mean(dim=2))  # they vary too little for half precision
        features = self.neck(torch.cat(means, dim=1))
        paths = [torch.cat([head(features) for head in self.heads], dim=1)]
        if self.kmers:
            paths.append(self.kmers(bases))
        return torch.stack(paths).float()

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        cfg = self.cfg
        is_penalised = self.training and cfg.gradient_penalty > 0
        bases = batch["input"].detach().requires_grad_(is_penalised)
        paths = self.paths(bases)
        if cfg.reverse_complement and not self.training:
            paths = (paths + self.paths(bases.flip(1, 2))) / 2
        mean = paths.mean(dim=0)

        if self.training:  # each path learns the targets by itself, so that their errors differ and the mean gains
            errors = self.scale.errors(paths, batch["target"])
        else:
            errors = self.scale.errors(mean, batch["target"])
        loss = 2 * F.huber_loss(errors, torch.zeros_like(errors), delta=cfg.huber_delta)
        output = {"preds": self.scale(mean), "fit_loss": loss}
        if self.kmers and self.training:
            squared_norm = self.kmers.coefficients.square().sum(dim=1).mean()
            loss = loss + cfg.kmer_l2 * squared_norm / len(paths)
        if is_penalised:
            output["gradient_loss"] = squared_input_gradient(mean, bases)
            loss = loss + cfg.gradient_penalty * output["gradient_loss"]
        output["loss"] = loss
        return output


def check_settings(cfg: fw.Config) -> None:
    if cfg.gradient_penalty and (cfg.compile_model or cfg.syncbn):
        raise fw.UsageError("gradient_penalty needs second derivatives, which compile_model and syncbn lack.")
    if cfg.kmer_size and not 2 <= cfg.kmer_size <= min(10, cfg.seq_len):
        raise fw.UsageError("kmer_size must be 0, or from 2 to 10 and at most seq_len.")
    if not cfg.kernel_sizes or not all(isinstance(sizes, list | tuple) for sizes in cfg.kernel_sizes):
        raise fw.UsageError("kernel_sizes takes a list for each block, as in [[3, 5, 7], [1, 3, 5]].")


def squared_input_gradient(outputs: Tensor, inputs: Tensor) -> Tensor:
    """An unbiased estimate of the Jacobian's squared norm, per output value, from one backward pass.

    The signs matter: under BatchNorm the plain sum of a batch's outputs hardly depends on the input.
    """
    signs = torch.randint_like(outputs, 2) * 2 - 1
    with torch.autocast(inputs.device.type, enabled=False):  # a backward pass keeps the types of its forward pass
        (gradient,) = torch.autograd.grad(outputs, inputs, signs, create_graph=True)
    return gradient.square().sum() / outputs.numel()
