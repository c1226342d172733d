"""Load weights from another run or another trainer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from foldwise.config.loading import for_fold
from foldwise.config.options import Config, as_list
from foldwise.core.console import say
from foldwise.core.errors import UsageError, first_few
from foldwise.engine.checkpoint import storage
from foldwise.engine.parallel import ranks
from foldwise.store.migrations import FORMAT


def create_checkpoint(
    cfg: Config, model: nn.Module, optimizer: Any = None, epoch: int = 0, scheduler: Any = None, scaler: Any = None
) -> dict[str, Any]:
    """A checkpoint for `torch.save`, for a moment of your own choosing."""
    while isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.get_submodule("_orig_mod" if hasattr(model, "_orig_mod") else "module")
    content = {"format": FORMAT, "model": model.state_dict()}
    if not cfg.save_weights_only:
        parts = {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
        content |= {"epoch": epoch} | {name: part.state_dict() for name, part in parts.items() if part is not None}
    return storage.plain(content)


def load_checkpoint(cfg: Config, model: nn.Module) -> None:
    """Load `cfg.pretrained_weights`, renamed and popped as the config says."""
    path = for_fold(cfg, "pretrained_weights")
    if not path:
        return
    expected = model.state_dict()
    weights = {_unwrapped(key, expected): value for key, value in _read(cfg, path).items()}
    for old in cfg.rename_weights or {}:
        if _unwrapped(old, expected) not in weights:
            raise UsageError(f"rename_weights names {old}, which is not in {path}.")
    renames = {_unwrapped(old, expected): new for old, new in (cfg.rename_weights or {}).items()}
    weights = {key: value for key, value in weights.items() if key not in renames} | {
        new: weights[old] for old, new in renames.items()
    }

    def popped(key: str) -> bool:
        return any(part in key for part in as_list(cfg.pop_weights))

    weights = {key: value for key, value in weights.items() if not popped(key)}
    shared = [key for key in weights if key in expected]
    if misfits := [k for k in shared if isinstance(weights[k], Tensor) and weights[k].shape != expected[k].shape]:
        raise UsageError(f"{path} has other shapes for {first_few(misfits)}. Leave them out with pop_weights.")
    missing = [key for key in expected if key not in weights and not popped(key)]
    unknown = [key for key in weights if key not in expected]
    gaps = "; ".join(f"{what} {first_few(keys)}" for what, keys in (("lacks", missing), ("also has", unknown)) if keys)
    if not shared:
        raise UsageError(f"No key of {path} is one of the model's: it {gaps or 'is empty once popped'}.")
    if gaps and cfg.pretrained_weights_strict:
        raise UsageError(f"{path} {gaps}. Use pop_weights or rename_weights, or set pretrained_weights_strict False.")
    model.load_state_dict(weights, strict=False)
    say(f"Loaded {len(shared)} of {len(expected)} tensors from {path}{'. It ' + gaps if gaps else ''}.")


def load_own_weights(net: nn.Module, path: Path, rank: int) -> None:
    """Load a checkpoint of this run, which only rank 0 may have on its disk."""
    load_exactly(net, ranks.share(storage.load(path)["model"] if rank == 0 else None), path)


def load_exactly(net: nn.Module, weights: Mapping[str, Any], path: Path | str) -> None:
    try:
        net.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(f"The model no longer fits {path}: {' '.join(str(error).split())[:400]}") from None


def _read(cfg: Config, path: str) -> Mapping[str, Any]:
    if not Path(path).is_file():
        raise UsageError(f"pretrained_weights is {path}, which is no file.")
    content = storage.load(path, cfg.trust_weights)
    if not isinstance(content, Mapping):
        raise UsageError(f"{path} holds a {type(content).__name__}, not weights.")
    nested = (content.get(key) for key in ("model", "state_dict", "model_state_dict"))
    return next((weights for weights in nested if isinstance(weights, Mapping)), content)


def _unwrapped(key: str, expected: Mapping[str, Any]) -> str:
    while key not in expected and key.startswith(("module.", "_orig_mod.")):
        key = key.partition(".")[2]
    return key
