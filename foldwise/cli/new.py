"""Start a competition folder, or add a recipe to one."""

import argparse
import os
import shlex

from foldwise.workflow.new import DEFAULT_RECIPE, Template, new_project


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--recipe", default=DEFAULT_RECIPE, help="one of those below (default: %(default)s)")
    parser.add_argument("--standalone", action="store_true", help="carry the foldwise package in the folder")
    lines = [f"  {recipe.name:<12}{recipe.about}" for recipe in Template.load().recipes.values()]
    parser.epilog = "\n".join(["recipes:", *lines])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


def run(args: argparse.Namespace) -> None:
    written = new_project(args.folder, args.recipe, args.standalone)
    recipe = Template.load().recipe(args.recipe)
    if os.path.samefile(args.folder, "."):
        print(f"Wrote {len(written)} files here. Next:\n")
    else:
        print(f"Wrote {len(written)} files in {args.folder}. Next:\n")
        print(f"  cd {shlex.quote(args.folder)}")
    if args.standalone or recipe.requires:
        print("  pip install -r requirements.txt")
    command = f"torchrun train.py -C cfg_{recipe.name}"
    if recipe.folds:
        command += " --fold 0"
    print(f"  {command}")
