"""Predict a test table with an experiment's finished runs, or with a blend.

Each run predicts through the source that it saved. Other flags override keys of your own, such as --data_folder, and
the options that apply to predicting, such as --batch_size_test.
"""

import argparse

from foldwise.cli._shared import add_table_encoding, whole_numbers
from foldwise.core.errors import UsageError

TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="an experiment's output_dir, or a blend's folder")
    add("--test_df", "--test-df", required=True, metavar="TABLE", help="the rows to predict")
    add("--sample_submission", "--sample-submission", metavar="TABLE", help="gives OUT its header, ids and order")
    add("-o", "--out", required=True, help="the table to write: a submission, or with no sample the predictions")
    add("--outside", action="append", default=[], metavar="NAME=FILE", help="an outside blend member's predictions")
    add("--jobs", type=int, help="runs at a time (as many as keep every GPU busy; on a CPU, 1)")
    add("--gpus", type=whole_numbers, metavar="0,1", help="the GPUs to use (all)")
    add_table_encoding(parser)


def run(args: argparse.Namespace) -> None:
    from foldwise.workflow.predict import predict

    outside = {}
    for text in args.outside:
        name, equals, file = text.partition("=")
        if not equals:
            raise UsageError(f"--outside takes NAME=FILE, not {text}.")
        outside[name] = file
    table = predict(
        args.run,
        args.test_df,
        args.sample_submission,
        args.out,
        overrides=args.overrides,
        outside=outside,
        jobs=args.jobs,
        gpus=args.gpus,
        table_encoding=args.table_encoding,
    )
    print(f"Wrote {len(table):,} rows to {args.out}.")
