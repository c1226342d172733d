"""`python -m foldwise.engine.checkpoint.strip SOURCE TARGET ...` copies checkpoints with nothing but their weights.

It is a program, so that a bundle can be made by a process that has no torch.
"""

import sys
from pathlib import Path

from foldwise.core.errors import FoldwiseError
from foldwise.engine.checkpoint import storage
from foldwise.store.migrations import FORMAT


def main(paths: list[str]) -> None:
    try:
        for source, target in zip(paths[::2], paths[1::2], strict=True):
            storage.save({"format": FORMAT, "model": storage.load(source)["model"]}, Path(target))
    except FoldwiseError as error:
        print(error, file=sys.stderr)
        sys.exit(error.status)


if __name__ == "__main__":
    main(sys.argv[1:])
