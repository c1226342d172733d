"""Download an experiment from S3.

What the disk has already is skipped, and a local file that differs moves under replaced/.
"""

import argparse

from foldwise.cli.push import add_bucket_arguments, bucket_options, print_outcome
from foldwise.core.errors import FoldwiseError

TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", help="the experiment's name in the bucket, such as cfg_x or cfg_x@out+a"
    )
    parser.add_argument("-o", "--output", metavar="DIR", help="the folder to fill (default: output/NAME)")
    add_bucket_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from foldwise.workflow.transfer import pull

    transfer = pull(args.name, args.output, **bucket_options(args))
    print_outcome(transfer, "Downloaded", transfer.folder)
    if transfer.failures:
        raise FoldwiseError("\n".join(transfer.failures))
