"""Flags and wording that several commands share."""

import argparse


def whole_numbers(text: str) -> list[int]:
    words = text.strip("[]").replace(",", " ").split()
    try:
        return [int(word) for word in words]
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes whole numbers such as 0,1,2, not {text!r}") from None


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--jobs", type=int, metavar="N", help="jobs at a time (one for each GPU, or 1 on a CPU)")
    add("--gpus", type=whole_numbers, metavar="0,1", help="the GPUs to use (all)")
    add("--gpus_per_job", "--gpus-per-job", type=int, default=1, metavar="N", help="ranks in each job (1)")


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}s"


def add_table_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--table_encoding",
        "--table-encoding",
        metavar="NAME",
        help="the encoding of your tables that are not UTF-8, such as cp1252 (the saved option)",
    )


def score_text(score: float | None) -> str:
    if score is None:
        return "none"
    return f"{score:.5g}"
