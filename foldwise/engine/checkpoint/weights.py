"""Load weights from this run, another run or another trainer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from foldwise.config.loading import for_fold
from foldwise.config.options import Config, as_list
from foldwise.core.console import say
from foldwise.core.errors import UsageError, first_few
from foldwise.engine.checkpoint import storage
from foldwise.engine.checkpoint.encoding import decode
from foldwise.engine.process.lifecycle import process

Weights = Mapping[str, Any]


def load_checkpoint(cfg: Config, model: nn.Module) -> None:
    """Load `cfg.pretrained_weights`, renamed and popped as the config says."""
    path = for_fold(cfg, "pretrained_weights")
    if not path:
        return
    expected = model.state_dict()
    weights = {_unwrapped(key, expected): value for key, value in _read(cfg, path).items()}
    weights = _renamed(weights, cfg.rename_weights or {}, expected, path)
    weights = {key: value for key, value in weights.items() if not _is_popped(cfg, key)}

    shared = [key for key in weights if key in expected]
    misfits = [key for key in shared if isinstance(weights[key], Tensor) and weights[key].shape != expected[key].shape]
    if misfits:
        raise UsageError(f"{path} has other shapes for {first_few(misfits)}. Leave them out with pop_weights.")
    mismatch = _mismatch(cfg, weights, expected)
    if not shared:
        raise UsageError(f"No key of {path} is one of the model's: it {mismatch or 'is empty once popped'}.")
    if mismatch and cfg.pretrained_weights_strict:
        raise UsageError(
            f"{path} {mismatch}. Use pop_weights or rename_weights, or set pretrained_weights_strict False."
        )

    model.load_state_dict(weights, strict=False)
    message = f"Loaded {len(shared)} of {len(expected)} tensors from {path}."
    if mismatch:
        message += f" It {mismatch}."
    say(message)


def load_own_weights(net: nn.Module, path: Path) -> None:
    """Load a checkpoint of this run, which only rank 0 may have on its disk."""
    weights = None
    if process.ranks.rank == 0:
        weights = decode(storage.load(path)["model"])
    load_exactly(net, process.ranks.broadcast(weights), path)


def load_exactly(net: nn.Module, weights: Weights, path: Path) -> None:
    try:
        net.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"The model no longer fits {path}: {cause[:400]}") from None


def _read(cfg: Config, path: str) -> Weights:
    if not Path(path).is_file():
        raise UsageError(f"pretrained_weights is {path}, which is no file.")
    content = storage.load(path, cfg.trust_weights)
    if not isinstance(content, Mapping):
        raise UsageError(f"{path} holds a {type(content).__name__}, not weights.")
    for key in ("model", "state_dict", "model_state_dict"):
        if isinstance(content.get(key), Mapping):
            return decode(content[key])
    return content


def _unwrapped(key: str, expected: Weights) -> str:
    """Without the prefixes that DDP and torch.compile add."""
    while key not in expected and key.startswith(("module.", "_orig_mod.")):
        key = key.partition(".")[2]
    return key


def _renamed(weights: Weights, renames: Mapping[str, str], expected: Weights, path: str) -> dict[str, Any]:
    kept = dict(weights)
    moved = {}
    for old, new in renames.items():
        key = _unwrapped(old, expected)
        if key not in weights:
            raise UsageError(f"rename_weights names {old}, which is not in {path}.")
        moved[new] = weights[key]
        kept.pop(key, None)
    return kept | moved


def _is_popped(cfg: Config, key: str) -> bool:
    return any(part in key for part in as_list(cfg.pop_weights))


def _mismatch(cfg: Config, weights: Weights, expected: Weights) -> str:
    """In words, or nothing."""
    missing = [key for key in expected if key not in weights and not _is_popped(cfg, key)]
    unexpected = [key for key in weights if key not in expected]
    words = []
    if missing:
        words.append(f"lacks {first_few(missing)}")
    if unexpected:
        words.append(f"also has {first_few(unexpected)}")
    return "; ".join(words)
