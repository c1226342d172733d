"""The config that this process loaded last, for `foldwise.read_table`.

Plug-ins do not hand it their config, and the copies that stored runs predict through cannot be changed.
"""

from foldwise.config.options import Config

_config: Config | None = None


def read_tables_as(cfg: Config) -> None:
    global _config
    _config = cfg


def current_config() -> Config:
    return _config or Config()
