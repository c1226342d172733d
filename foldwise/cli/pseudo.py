"""Write a training table for each fold, with unlabelled rows added under that fold's own models' labels."""

import argparse
import shlex

from foldwise.cli._shared import add_table_encoding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the output_dir of an experiment whose folds have finished")
    add("-o", "--out", required=True, metavar="DIR", help="the folder to write")
    add("--table", "--test_df", help="the unlabelled rows (the experiment's test_df)")
    add("--confidence", type=float, metavar="P", help="hard labels, for the rows that are this sure (soft, for all)")
    add_table_encoding(parser)


def run(args: argparse.Namespace) -> None:
    from foldwise.workflow.pseudo import pseudo_label

    tables = pseudo_label(args.run, args.out, args.table, args.confidence, table_encoding=args.table_encoding)
    for table in tables:
        print(f"{table.path}: {table.labelled:,} labelled rows, and {table.pseudo:,} of {table.offered:,} unlabelled")
    paths = [str(table.path) for table in tables]
    folders = tables[0].folders
    if "mask_folder" not in folders and not any("," in path for path in paths):  # the config may lack that key
        flags = folders | {"train_df": ",".join(paths)}
        print("Train on them with", *(f"--{key} {shlex.quote(value)}" for key, value in flags.items()))
        return
    settings = folders | {"train_df": paths[0] if tables[0].fold is None else paths}
    print("Train on them with", "; ".join(f"cfg.{key} = {value!r}" for key, value in settings.items()))
