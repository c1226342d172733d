"""Start a competition folder, or add a recipe to one."""

import argparse
import os
import shlex


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument(
        "--recipe", default="digits", help="digits (the default), image, text, dna, cells, afm or electrons"
    )
    parser.add_argument("--standalone", action="store_true", help="carry the foldwise package in the folder")


def run(args: argparse.Namespace) -> None:
    from foldwise.workflow.new import new_project, template

    written = new_project(args.folder, args.recipe, args.standalone)
    recipe = args.recipe.removeprefix("cfg_")
    about = template()["recipes"][recipe]
    here = os.path.samefile(args.folder, ".")
    print(f"Wrote {len(written)} files {'here' if here else f'in {args.folder}'}. Next:\n")
    if not here:
        print(f"  cd {shlex.quote(args.folder)}")
    if args.standalone or about.get("requires"):
        print("  pip install -r requirements.txt")
    print(f"  torchrun train.py -C cfg_{recipe}{' --fold 0' if about.get('folds', True) else ''}")
