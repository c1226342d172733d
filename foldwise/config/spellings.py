"""Other ways in which config files written for another train.py say what an option takes. Flags are strict."""

import math
import numbers
from contextlib import suppress
from typing import Any

from foldwise.config.option import Option
from foldwise.config.options import OPTIONS

_PRECISIONS = {
    **dict.fromkeys(("fp16", "float16", "torch.float16"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16", "torch.bfloat16"), "bf16"),
}
# By the value as lower-case text.
_SYNONYMS: dict[str, dict[str, Any]] = {
    "schedule": {"cosineannealinglr": "cosine", "step": "steplr"},
    "metric_mode": {"maximize": "max", "minimize": "min"},
    "amp_dtype": _PRECISIONS,
    "mixed_precision": dict.fromkeys(_PRECISIONS, True) | {"no": False},
    "resume": {"true": "auto"},
    "log_level": {"debug": "info", "10": "info", "20": "info", "30": "warning", "40": "error"},
}
# -1 and infinity turn these off.
_LIMITS = ("max_steps", "max_hours", "early_stopping", "clip_grad", "eval_epochs", "eval_steps", "save_steps")
# A default would be a guess.
_NEEDED_TO_TRAIN = ("lr", "optimizer", "batch_size")


def respelled(values: dict[str, Any]) -> dict[str, Any]:
    """A config file's values, in the options' own spelling where the meaning is plain. The check refuses the rest."""
    plain = dict(values)
    if precision := _PRECISIONS.get(str(values.get("mixed_precision")).lower()):
        plain["amp_dtype"] = values.get("amp_dtype") or precision
    needed = _NEEDED_TO_TRAIN if values.get("train", True) else ()
    for key, declared in OPTIONS.items():
        if key in plain and declared.kind is not Any:
            value = _respelled(declared, plain[key])
            unset = declared.says_off(value) and not declared.can_be_off  # as adv_lr = None is, beside awp = False
            plain[key] = declared.default if unset and key not in needed else value
    return plain


def _respelled(declared: Option, value: Any) -> Any:
    word = str(value).lower()
    if word == "none" or (isinstance(value, list | tuple | dict) and not value):
        return None
    if word in declared.choices:
        return word
    if isinstance(value, str) and declared.kinds[0] in (int, float):
        with suppress(ValueError):
            value = float(value)
    if declared.name in _LIMITS and isinstance(value, numbers.Real) and value in (-1, math.inf):
        return None
    return _SYNONYMS.get(declared.name, {}).get(word, value)
