"""Add a fold column to a table: plain, stratified, grouped, both, or by time."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", metavar="TABLE", help="the table to split")
    add("-o", "--out", required=True, help="the table to write: the same cells, and a fold column")
    add("-k", "--k", type=int, default=5, help="the number of folds (5)")
    add("--stratify", nargs="+", action="extend", default=[], metavar="COL", help="balance these classes or amounts")
    add("--group", metavar="COL", help="keep the rows that share this value in one fold")
    add("--time", metavar="COL", help="folds in the order of this date or number, for fold_mode 'forward'")
    add("--seed", type=int, default=0, help="another seed gives other folds (0)")
    add("--bins", type=int, help="stratify numbers by this many quantiles (chosen from the data)")
    add("--label-sep", "--label_sep", metavar="SEP", help="what stands between several labels in one cell, such as ' '")
    add("--date-order", "--date_order", choices=["dmy", "mdy", "ymd"], help="how to read dates such as 01/02/2024")
    add("--table-encoding", "--table_encoding", metavar="NAME", help="TABLE's encoding, if it is not UTF-8")


def run(args: argparse.Namespace) -> None:
    from foldwise.workflow.folds import balance, write_folds

    columns = {name: getattr(args, name) for name in ("stratify", "group", "time", "label_sep", "date_order")}
    folded = write_folds(
        args.table, args.out, args.k, encoding=args.table_encoding, seed=args.seed, bins=args.bins, **columns
    )
    print(balance(folded, **columns).reset_index().to_string(index=False, float_format="{:.6g}".format))
    print(f"Wrote {len(folded):,} rows in {args.k} folds to {args.out}.")
    if args.time:
        print('Set cfg.fold_mode = "forward": each fold then trains on earlier rows only. Fold -1 is never validated.')
