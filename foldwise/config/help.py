"""`train.py --help` and the options page, from the declarations."""

import itertools
import textwrap

from foldwise.config.options import OPTIONS

USAGE = """usage: torchrun [--nproc_per_node N] train.py -C CONFIG [--KEY VALUE ...]
       python train.py -C CONFIG [--KEY VALUE ...]

  -C, --config    A module in configs/ that defines cfg.

Every other flag overrides one key of the config, an option below or one of your own:
--lr 1e-4, --batch-size=8, --awp, --val_df None, --img_size 224,224.
Where torchrun takes a flag for one of its own (it does --monitor), put a bare -- before it."""


def help_text() -> str:
    lines = [USAGE]
    for group, options in itertools.groupby(OPTIONS.values(), key=lambda declared: declared.group):
        lines.append(f"\n{group}:")
        for declared in options:
            text = declared.help
            if declared.choices:
                text += f" ({', '.join(declared.choices)})"
            text += f" [{declared.default}]"
            lines += textwrap.wrap(text, 110, initial_indent=f"  --{declared.name:<27}", subsequent_indent=" " * 31)
    return "\n".join(lines)


def options_page() -> str:
    lines = [
        "# Options",
        "",
        "<!-- Written by `make docs` from foldwise/config/options.py. -->",
        "",
        "    cfg.lr = 1e-4                         # in a config",
        "    torchrun train.py -C cfg_x --lr 1e-4  # or as a flag",
        "",
        "A *step* is an optimizer step.",
        '`None`, `False`, `0` and `""` all mean "off" wherever an option can be off. *Affects* says what a change',
        "of the option means for [a run that exists already](runs.md#the-same-command-again).",
    ]
    for group, options in itertools.groupby(OPTIONS.values(), key=lambda declared: declared.group):
        lines += ["", f"## {group}", "", "| option | default | takes | affects | meaning |", "|---|---|---|---|---|"]
        for declared in options:
            meaning = declared.help.replace("<", "&lt;").replace(" _", r" \_")
            lines.append(
                f"| `{declared.name}` | `{declared.default!r}` | {declared.takes} | {declared.affects} | {meaning} |"
            )
    return "\n".join(lines) + "\n"
