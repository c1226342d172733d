"""The `foldwise` command. Each public module here is one subcommand, and only parses and prints.

A subcommand has a docstring (its help), `add_arguments(parser)` and `run(args)`. With `TAKES_OVERRIDES = True`, the
flags that it does not know arrive as `args.overrides`. It imports its workflow inside `run`, to keep `--help` quick.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from foldwise import __version__
from foldwise.core.errors import FoldwiseError
from foldwise.core.files import access_errors
from foldwise.core.secrets import scrub, scrub_console

# The exit statuses that a shell gives for SIGINT and SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is the command's own, and a config that it loads may print or crash
        scrub_console()
    parser = _parser()
    args, overrides = parser.parse_known_args(argv)
    if overrides and not getattr(args.command, "TAKES_OVERRIDES", False):
        parser.error(scrub(f"unrecognized arguments: {' '.join(overrides)}"))
    args.overrides = overrides
    try:
        with access_errors():
            return args.command.run(args) or 0
    except FoldwiseError as error:
        print(scrub(f"error: {error}"), file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would complain once more when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="foldwise", description="From a raw table to a final blend.")
    parser.add_argument("--version", action="version", version=f"foldwise {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{found.name}")
        about = module.__doc__ or ""
        command = commands.add_parser(found.name, help=about.splitlines()[0], description=about, allow_abbrev=False)
        command.set_defaults(command=module)
        module.add_arguments(command)
    return parser
