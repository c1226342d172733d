"""The state of a config's value, as plain JSON that is the same in every process and on every machine."""

import dataclasses
import enum
import functools
import math
import os
import random
import re
import sys
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from foldwise.config.options import OPTIONS, RUN_VALUES, Config
from foldwise.core.files import digest
from foldwise.core.secrets import blanked, is_secret_name
from foldwise.store.identity.code import file_meaning, function_meaning
from foldwise.store.identity.values import HASHED, last_name
from foldwise.store.sources import reached_from
from foldwise.store.user_modules import is_users_file

_LONGEST_ARRAY_SPELLED_OUT = 1000
_PATH = re.compile(r"[\w.~-]*/[^\n:]{0,500}")
_MOST_PATHS = 8
_LOWEST_ADDRESS = 1 << 32
_MOST_OBJECTS = 200_000  # a client or a session may lead to half of the process


class StateReader:
    """Plain data stays readable, and any other object becomes a checksum of its state."""

    def __init__(self, cfg: Config) -> None:
        written = getattr(sys.modules.get(cfg.config_file.stem), "cfg", cfg)  # before the flags were applied
        self._configs = [cfg, written]
        if _is_users_class(type(written)):
            self._configs.append(type(written))
        self.is_whole = True  # False once something had no state to read, or one that is drawn anew in each process
        self._read: dict[int, tuple[Any, Any]] = {}  # with the object itself, so that no other takes its id
        self._cfg = cfg
        self.paths: list[str] = []  # the first that objects hold. They are left out of those objects' checksums

    def state(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else str(value)
        if id(value) not in self._read:
            self._read[id(value)] = value, "itself"
            self._read[id(value)] = value, self._state_or_type(value)
        return self._read[id(value)][1]

    def _state_or_type(self, value: Any) -> Any:
        try:
            if len(self._read) < _MOST_OBJECTS or isinstance(value, list | tuple | dict | os.PathLike):
                return self._data_or_checksum(value)
        except Exception:  # whatever an object does when it is looked at, it must not end the run
            pass
        self.is_whole = False
        return f"{HASHED}{_library_name(type(value))}"

    def _data_or_checksum(self, value: Any) -> Any:
        if self._is_the_config(value):
            return "the config"  # whose keys count by themselves
        if isinstance(value, Config):  # another one, such as a teacher's
            return self._mapping({key: item for key, item in vars(value).items() if _is_a_setting(key, item)})
        if isinstance(value, os.PathLike):
            return self.state(os.fspath(value))
        if isinstance(value, np.generic):
            return self.state(value.item())
        if type(value) in (list, tuple):
            return [self.state(item) for item in value]
        if type(value) in (set, frozenset):
            return sorted((self.state(item) for item in sorted(value, key=_order_in_a_set)), key=repr)
        if isinstance(value, dict) and not isinstance(value, OrderedDict) and not _is_users_class(type(value)):
            return self._mapping(value)
        if type(value) is SimpleNamespace:
            return self._mapping(vars(value))
        if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__") and _is_users_class(type(value)):
            return {"class": self.state(type(value))} | self._mapping(vars(value))  # its fields may name data
        if isinstance(value, np.ndarray) or _is_torch(value, "Tensor"):
            return self._array(value)

        return f"{HASHED}{digest(self._without_paths(blanked(self._object(value))))}"

    def _without_paths(self, state: Any) -> Any:
        if isinstance(state, dict):
            return {key: self._without_paths(state[key]) for key in sorted(state)}
        if isinstance(state, list):
            return [self._without_paths(item) for item in state]
        if not isinstance(state, str) or not _PATH.fullmatch(state):
            return state
        if state not in self.paths and len(self.paths) < _MOST_PATHS:
            self.paths.append(state)
        if state in self.paths:
            return f"path {self.paths.index(state)}"
        return last_name(state)

    def _is_the_config(self, value: Any) -> bool:
        return any(value is config for config in self._configs)

    def _mapping(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        return {self._key(key): self.state(item) for key, item in mapping.items()}

    def _key(self, key: Any) -> str:
        if type(key) is str:
            return key
        return str(self.state(key))

    def _array(self, array: Any) -> Any:
        if _is_torch(array, "Tensor"):
            if array.requires_grad:  # a layer's initial weights, which each process draws anew
                self.is_whole = False
                return f"{HASHED}weights {tuple(array.shape)}"
            array = array.detach().cpu().to_dense()
            if array.is_floating_point():
                array = array.double()  # numpy has no bfloat16
            array = array.numpy()
        if array.size <= _LONGEST_ARRAY_SPELLED_OUT:
            return self.state(array.tolist())
        if array.dtype.kind in "OV":  # their bytes are addresses, or have gaps
            return f"{HASHED}{digest(self.state(array.tolist()))}"
        return f"{HASHED}{array.shape} {digest(array.tobytes())}"

    def _object(self, value: Any) -> Any:
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        if value is os.environ:
            return "the environment"
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return [self.state(value.__func__), self.state(value.__self__)]
        if isinstance(value, BuiltinFunctionType):
            return [_library_name(value), self._owner(value.__self__)]
        if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
            return self.state(value.__wrapped__)
        if isinstance(value, property):
            return self.state([value.fget, value.fset])
        if isinstance(value, functools.cached_property):
            return self.state(value.func)
        if isinstance(value, functools.partial):
            return self.state([value.func, value.args, value.keywords])
        if isinstance(value, enum.Enum):
            return [type(value).__name__, value.name, self.state(value.value)]
        if isinstance(value, bytes | bytearray):
            return digest(bytes(value))
        if isinstance(value, complex | range | slice):
            return repr(value)
        if isinstance(value, pd.DataFrame | pd.Series | pd.Index):
            return self._table(value)
        if _is_generator(value):
            self.is_whole = False
            return _library_name(type(value))
        return [self.state(type(value)), self._instance(value)]

    def _module(self, module: ModuleType) -> Any:
        file = vars(module).get("__file__")
        if not is_users_file(file):
            return module.__name__
        return sorted({file_meaning(source.file) for source in reached_from(self._cfg, [Path(str(file))])})

    def _owner(self, owner: Any) -> Any:
        """Of a built-in method, such as a dict's `get`."""
        if isinstance(owner, ModuleType) or type(owner).__name__ == "PyCapsule":
            return None
        return self.state(owner)

    def _table(self, table: Any) -> Any:
        if isinstance(table, pd.Index):
            return self.state(table.to_numpy())
        columns = [[str(name), self.state(column.to_numpy())] for name, column in pd.DataFrame(table).items()]
        return [self.state(table.index), columns]

    def _instance(self, value: Any) -> Any:
        """What pickle would save of it."""
        if _is_torch(value, "nn", "Module"):
            return [self._attributes(value, vars(value)), list(value._modules)]  # the layers' order counts
        try:
            reduced = value.__reduce_ex__(2)
        except Exception:
            self.is_whole = False
            return self._attributes(value, getattr(value, "__dict__", {}))
        if isinstance(reduced, str):  # a name in its library
            return reduced
        _, arguments, state, items, pairs = [*reduced, None, None, None][:5]
        if isinstance(state, dict):
            state = self._attributes(value, state)
        else:
            state = self.state(state)
        return [self.state(arguments), state, self.state(list(items or [])), self.state(list(pairs or []))]

    def _attributes(self, owner: Any, attributes: Mapping[Any, Any]) -> dict[str, Any]:
        is_a_librarys = not _is_users_class(type(owner))
        is_reseeded = hasattr(type(owner), "set_random_seed")
        state = {}
        for name, item in attributes.items():
            name = self._key(name)
            if _is_generator(item) and (is_a_librarys or is_reseeded):
                continue
            is_an_address = name.endswith("_id") and type(item) is int and item > _LOWEST_ADDRESS
            if is_a_librarys and (name.endswith("_version") or is_an_address):
                continue
            state[name] = self.state(item)
            # Libraries add such attributes from version to version. A secret's name is blank in saved source.
            if state[name] in (None, "", [], {}) and (name.startswith("_") or is_secret_name(name)):
                del state[name]
        return state

    def _class(self, kind: type) -> Any:
        if not _is_users_class(kind):
            return _library_name(kind)
        members = {}
        for name, member in vars(kind).items():
            if _is_written_by_the_user(name, member):
                members[name] = self.state(member)
        return [kind.__name__, self.state(kind.__bases__), members]

    def _function(self, function: FunctionType) -> Any:
        code = function.__code__
        closure = [self.state(_content_of(cell)) for cell in function.__closure__ or ()]
        if not is_users_file(function.__globals__.get("__file__", code.co_filename)):
            return [_library_name(function), closure]

        names = _names_in(code)
        read = {}
        for name in sorted(names & function.__globals__.keys()):
            read[name] = self._global(function.__globals__[name], names)
        meaning = function_meaning(code) or self._bytecode(code)
        return [meaning, closure, read, self.state(function.__defaults__), self.state(function.__kwdefaults__)]

    def _global(self, value: Any, names: set[str]) -> Any:
        """Of a config or a module of the user's, only what the function names."""
        is_users_module = isinstance(value, ModuleType) and _is_users_module(value)
        if not (is_users_module or self._is_the_config(value)):
            return self.state(value)
        state = {}
        for name in sorted(names.intersection(dir(value))):
            if not name.startswith("__"):
                state[name] = self._global(getattr(value, name), names - {name})
        return state

    def _bytecode(self, code: CodeType) -> Any:
        constants = [
            self._bytecode(item) if isinstance(item, CodeType) else self.state(item) for item in code.co_consts
        ]
        return [code.co_code.hex(), code.co_names, constants]


def _is_a_setting(key: str, value: Any) -> bool:
    """An option at its default is none, so that an option added later changes nothing."""
    if key not in OPTIONS:
        return key not in RUN_VALUES
    is_default = type(value) is type(OPTIONS[key].default) and value == OPTIONS[key].default
    return not is_default and OPTIONS[key].affects != "execution"


def _is_torch(value: Any, *path: str) -> bool:
    """Without importing torch: if nothing has, no value is one of its."""
    torch: Any = sys.modules.get("torch")
    return torch is not None and isinstance(value, functools.reduce(getattr, path, torch))


def _is_generator(value: Any) -> bool:
    """Of random numbers."""
    return isinstance(value, random.Random | np.random.Generator | np.random.RandomState) or _is_torch(
        value, "Generator"
    )


def _is_users_module(module: ModuleType) -> bool:
    places = [vars(module).get("__file__"), *vars(module).get("__path__", [])]
    return any(is_users_file(place) for place in places)


def _is_written_by_the_user(name: str, member: Any) -> bool:
    """Python and metaclasses add members of their own, and others in each version."""
    if isinstance(member, FunctionType):
        return not member.__code__.co_filename.startswith("<string>") and not _is_a_librarys_special(name, member)
    return not name.startswith(("__", "_abc_")) and type(member).__name__ != "member_descriptor"


def _is_a_librarys_special(name: str, function: FunctionType) -> bool:
    if not name.startswith("__") or is_users_file(function.__globals__.get("__file__")):
        return False
    return name not in ("__init__", "__call__")  # these are the user's, inside a wrapper


def _is_users_class(kind: type) -> bool:
    return is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None))


def _library_name(code: Any) -> str:
    """Without the modules in between, among which libraries move things. A version's, such as v2, stays."""
    package, *modules = (getattr(code, "__module__", None) or "").split(".")
    versions = [name for name in modules if re.fullmatch(r"v\d+", name)]
    return ".".join([package, *versions, code.__qualname__])


def _order_in_a_set(item: Any) -> str:
    """So that paths are met in the same order in each process."""
    return str(item) if isinstance(item, str | os.PathLike) else ""


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return None


def _names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it reads, in the functions inside it too."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names - {"__file__", "__name__", "__doc__"}
