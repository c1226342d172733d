"""This process's rank, device, threads and precision."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from foldwise.config import prepare
from foldwise.config.loading import derive_accumulation
from foldwise.config.options import Config
from foldwise.core.console import say
from foldwise.core.errors import UsageError
from foldwise.engine.parallel import ranks
from foldwise.engine.process import cuda, ending, memory
from foldwise.engine.process.nested import map_leaves
from foldwise.engine.process.seeding import set_seed
from foldwise.engine.step.optimizers import check_optimizer


def init_device(cfg: Config) -> None:
    """Join the other ranks, if torchrun started any, and put rank, device and precision on `cfg`."""
    cfg.rank, cfg.local_rank = ranks.own_rank(), int(os.environ.get("LOCAL_RANK", 0))
    cfg.world_size = int(os.environ.get("WORLD_SIZE", 1))
    cfg.distributed = cfg.world_size > 1
    derive_accumulation(cfg)
    check_optimizer(cfg)
    cfg.device = _pick_device(cfg)
    cfg.autocast_dtype = _autocast_dtype(cfg)
    cfg.mixed_precision = cfg.autocast_dtype is not None
    if cfg.deterministic and not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True, warn_only=True)  # existing configs set it, whatever their models use
    if cfg.device == "cpu":
        memory.keep_what_is_freed()
    if cfg.syncbn and cfg.distributed and cfg.device == "cpu":
        raise UsageError("syncbn needs GPUs: torch has no SyncBatchNorm on a CPU. Give --syncbn False.")
    if cfg.device == "cpu" and cfg.distributed and _torchrun_chose_one_thread():
        cores = len(os.sched_getaffinity(0))
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", cfg.world_size))))
    if cfg.distributed:
        ranks.join("gloo" if cfg.device == "cpu" else "nccl", cfg.dist_timeout, ending.end_with_peer)


def prepare_data(cfg: Config) -> None:
    """Make missing data on one process. The other ranks wait, however long it takes."""
    for turn in (cfg.rank == 0, cfg.rank != 0 and cfg.local_rank == 0):  # then machines with a disk of their own
        if turn:
            set_seed(0)
            prepare.prepare_data(cfg)
        ranks.barrier()
    set_seed(0)  # the run's seed is not known yet, and all ranks must read the same rows


def _pick_device(cfg: Config) -> str:
    if gpu := cuda.claim(cfg):
        return gpu
    if cfg.gpu > 0:
        say(f"gpu is {cfg.gpu}, but there is no CUDA device here.")
    return "mps" if cfg.gpu >= 0 and not cfg.distributed and torch.backends.mps.is_available() else "cpu"


def _autocast_dtype(cfg: Config) -> torch.dtype | None:
    if not cfg.mixed_precision:
        return None
    if cfg.amp_dtype != "auto":
        return torch.bfloat16 if cfg.amp_dtype == "bf16" else torch.float16
    return cuda.half_precision() if cuda.is_cuda(cfg.device) else None


def _torchrun_chose_one_thread() -> bool:
    """torchrun sets OMP_NUM_THREADS=1 unless the user did. Only its own first environment tells which it was."""
    try:
        inherited = Path(f"/proc/{os.getppid()}/environ").read_bytes()
    except OSError:
        return False
    return "TORCHELASTIC_RUN_ID" in os.environ and b"OMP_NUM_THREADS=" not in inherited


def device_type(cfg: Config) -> str:
    return str(cfg.device).partition(":")[0]


def autocast(cfg: Config) -> AbstractContextManager[Any]:
    """A block for one forward pass. A block caches its casts, which go stale when weights change in place."""
    return torch.autocast(device_type(cfg), cfg.autocast_dtype) if cfg.mixed_precision else nullcontext()


def grad_scaler(cfg: Config) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(device_type(cfg), enabled=cfg.autocast_dtype == torch.float16)


def place_model(cfg: Config, net: torch.nn.Module) -> torch.nn.Module:
    if cfg.syncbn and cfg.distributed:
        from timm.layers import convert_sync_batchnorm  # torch's own drops the activation of timm's BatchNormAct2d

        net = convert_sync_batchnorm(net)
    if cfg.channels_last:
        for tensor in (*net.parameters(), *net.buffers()):
            if tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
    return net.to(cfg.device)


def batch_to_device(batch: Any, device: str | torch.device) -> Any:
    """Move every tensor of a nested batch, and whatever else has a `.to`."""
    if device == "cpu":
        return batch
    if cuda.is_cuda(device):
        batch = cuda.Upload(batch, str(device)).finish()
    return map_leaves(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch)
