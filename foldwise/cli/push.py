"""Upload an experiment to S3.

Bucket, prefix, endpoint and name are those that its runs were started with, unless flags or -C say otherwise. What the
bucket has already is skipped.
"""

import argparse
from typing import TYPE_CHECKING, Any

from foldwise.core.errors import UsageError

if TYPE_CHECKING:
    from foldwise.workflow.transfer import Transfer

TAKES_OVERRIDES = True

BUCKET_FLAGS = {
    "s3_bucket_name": (str, "the bucket"),
    "s3_prefix": (str, "what the keys start with, before the experiment's name (default: output)"),
    "s3_endpoint_url": (str, "the address of an S3-compatible store (default: AWS)"),
    "s3_access_key": (str, "default: the usual AWS credentials"),
    "s3_secret_key": (str, "default: the usual AWS credentials"),
    "s3_retry_seconds": (float, "give up when nothing has moved for this long (default: 60)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the experiment's output_dir")
    parser.add_argument("--name", help="the experiment's name in the bucket")
    add_bucket_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from foldwise.workflow.transfer import push

    transfer = push(args.run, name=args.name, **bucket_options(args))
    print_outcome(transfer, "Uploaded", transfer.url)


def add_bucket_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-C", "--config", help="take the S3 options from this config")
    for key, (kind, about) in BUCKET_FLAGS.items():
        parser.add_argument(f"--{key}", f"--{key.replace('_', '-')}", type=kind, metavar="VALUE", help=about)


def bucket_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {key: getattr(args, key) for key in BUCKET_FLAGS}
    if args.config:
        from foldwise.config.loading import load_config

        options["cfg"] = load_config(["-C", args.config, *args.overrides])
    elif args.overrides:
        flag = args.overrides[0].partition("=")[0]
        raise UsageError(f"{flag} is no flag of this command, and overrides need -C.")
    return options


def print_outcome(transfer: "Transfer", verb: str, target: object) -> None:
    for note in transfer.notes:
        print(note)
    if transfer.copied or transfer.notes or transfer.failures:
        files = f"{len(transfer.copied)} files"
        if len(transfer.copied) == 1:
            files = "1 file"
        megabytes = sum(transfer.copied.values()) / 1e6
        print(f"{verb} {files} ({megabytes:.1f} MB) to {target}")
    else:
        print(f"{transfer.folder} and {transfer.url} need no transfer.")
