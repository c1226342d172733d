from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import foldwise as fw
from target_scale import TargetScale


class Inception(nn.Module):
    """Convolutions of several widths, side by side."""

    def __init__(self, inputs: int, channels: int, sizes: list[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv1d(inputs, channels, size, padding="same", bias=False) for size in sizes)
        self.norm = nn.BatchNorm1d(channels * len(sizes))
        nn.init.constant_(self.norm.bias, -1.0)  # a motif is rare, so start with few matches

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(torch.cat([branch(x) for branch in self.branches], dim=1)).relu()


class KmerPath(nn.Module):
    """A linear model on the counts of k-mers and the three shorter sizes. Products of one-hot bases count them."""

    def __init__(self, k: int, outputs: int) -> None:
        super().__init__()
        self.k, self.sizes = k, range(max(1, k - 3), k + 1)
        self.weight = nn.Parameter(torch.zeros(outputs, sum(4**size for size in self.sizes)))

    @property
    def coefficients(self) -> Tensor:
        return self.weight / 100  # thousands of them add up, so they take smaller steps than the rest

    def count(self, bases: Tensor) -> Tensor:
        """How often each k-mer occurs, in alphabetical order."""
        shifted = bases.unfold(2, self.k, 1).unbind(3)
        halves = []
        for word, *others in (shifted[: self.k // 2], shifted[self.k // 2 :]):
            for base in others:
                word = (word.unsqueeze(2) * base.unsqueeze(1)).flatten(1, 2)
            halves.append(word)
        return (halves[0] @ halves[1].mT).flatten(1)

    def forward(self, bases: Tensor) -> Tensor:
        counts = self.count(bases)
        counts = counts - counts.mean(dim=1, keepdim=True)
        return F.linear(torch.cat([counts.unflatten(1, (4**n, -1)).sum(2) for n in self.sizes], 1), self.coefficients)


class Net(nn.Module):
    def __init__(self, cfg: fw.Config, dataset: Any) -> None:
        super().__init__()
        if cfg.gradient_penalty and (cfg.compile_model or cfg.syncbn):
            raise fw.UsageError("gradient_penalty needs second derivatives, which compile_model and syncbn lack.")
        if cfg.kmer_size and not 2 <= cfg.kmer_size <= min(10, cfg.seq_len):
            raise fw.UsageError("kmer_size must be 0, or from 2 to 10 and at most seq_len.")
        if not cfg.kernel_sizes or not all(isinstance(sizes, list | tuple) for sizes in cfg.kernel_sizes):
            raise fw.UsageError("kernel_sizes takes a list for each block, as in [[3, 5, 7], [1, 3, 5]].")
        self.cfg, outputs = cfg, dataset.targets.shape[1]
        widths = [cfg.branch_channels * len(sizes) for sizes in cfg.kernel_sizes]
        self.backbone = nn.ModuleList(
            Inception(inputs, cfg.branch_channels, sizes)
            for inputs, sizes in zip([4, *widths], cfg.kernel_sizes, strict=False)
        )
        self.neck = nn.Sequential(nn.BatchNorm1d(sum(widths), affine=False), nn.Dropout(cfg.dropout))
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(sum(widths), cfg.head_size), nn.GELU(), nn.Linear(cfg.head_size, size))
            for size in ([1] * outputs if cfg.separate_heads else [outputs])
        )
        self.kmers = KmerPath(cfg.kmer_size, outputs) if cfg.kmer_size else None
        self.scale = TargetScale(dataset.targets)

    def paths(self, bases: Tensor) -> Tensor:
        """The standardised outputs of each path: (paths, batch, outputs)."""
        x = bases
        means: list[Tensor] = []
        for block in self.backbone:
            x = block(F.max_pool1d(x, self.cfg.pool_size, ceil_mode=True) if means else x)
            means.append(x.float().mean(dim=2))  # they vary too little for half precision
        features = self.neck(torch.cat(means, dim=1))
        convolved = torch.cat([head(features) for head in self.heads], dim=1)
        return torch.stack([convolved, self.kmers(bases)] if self.kmers else [convolved]).float()

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        cfg, penalised = self.cfg, self.training and self.cfg.gradient_penalty > 0
        bases = batch["input"].detach().requires_grad_(penalised)
        paths = self.paths(bases)
        if cfg.reverse_complement and not self.training:
            paths = (paths + self.paths(bases.flip(1, 2))) / 2
        mean = paths.mean(dim=0)

        # Each path learns the targets by itself, so that their errors differ and the mean gains.
        errors = self.scale.errors(paths if self.training else mean, batch["target"])
        loss = 2 * F.huber_loss(errors, torch.zeros_like(errors), delta=cfg.huber_delta)
        output = {"preds": self.scale(mean), "fit_loss": loss}
        if self.kmers and self.training:
            loss = loss + cfg.kmer_l2 * self.kmers.coefficients.square().sum(dim=1).mean() / len(paths)
        if penalised:
            output["gradient_loss"] = squared_input_gradient(mean, bases)
            loss = loss + cfg.gradient_penalty * output["gradient_loss"]
        return output | {"loss": loss}


def squared_input_gradient(outputs: Tensor, inputs: Tensor) -> Tensor:
    """An unbiased estimate of the Jacobian's squared norm, per output value, from one backward pass.

    The signs matter: under BatchNorm the plain sum of a batch's outputs hardly depends on the input.
    """
    signs = torch.randint_like(outputs, 2) * 2 - 1
    with torch.autocast(inputs.device.type, enabled=False):  # a backward pass keeps the types of its forward pass
        (gradient,) = torch.autograd.grad(outputs, inputs, signs, create_graph=True)
    return gradient.square().sum() / outputs.numel()
