"""One self-contained page on experiments and sweeps, finished or not."""

import html
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foldwise import __version__
from foldwise.core.errors import UsageError
from foldwise.core.files import write_text
from foldwise.core.secrets import scrub
from foldwise.workflow.compare.bootstrap import RESAMPLES
from foldwise.workflow.report.errors import describe_errors
from foldwise.workflow.report.finding import find
from foldwise.workflow.report.leaderboard import describe_leaderboards, read_entries
from foldwise.workflow.report.runs import describe_runs
from foldwise.workflow.report.sweeps import describe_sweep

_SCRIPTS = ("widgets.js", "curves.js", "sections.js")


@dataclass(frozen=True)
class Report:
    """As a notebook cell's value, it shows the page."""

    path: Path
    notes: list[str]

    def _repr_html_(self) -> str:
        page = html.escape(self.path.read_text(encoding="utf-8"))
        style = "width: 100%; height: 800px; border: 0"
        return f'<iframe sandbox="allow-scripts allow-downloads" style="{style}" srcdoc="{page}"></iframe>'


def report(
    paths: Sequence[str | Path] | str | Path = (), out: str | Path = "output/report.html", resamples: int = RESAMPLES
) -> Report:
    """Write the page for the experiments and sweeps at or under `paths` (output/). `resamples` is as in `compare`."""
    out = Path(out)
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UsageError(f"The report is one .html file, and {out} does not name one.")
    notes: list[str] = []
    folders, sweeps = find([paths] if isinstance(paths, str | Path) else paths, notes)
    entries = read_entries(folders, notes)
    contests = describe_leaderboards(entries, resamples, notes)
    entries = [entry for contest, _ in contests for entry in contest]
    content = {
        "title": Path.cwd().name,
        "made": f"{time.strftime('%Y-%m-%d %H:%M %Z')}, foldwise {__version__}",
        "experiments": [entry.name for entry in entries],
        "contests": [board | describe_errors(contest, notes) for contest, board in contests],
        "runs": describe_runs(entries),
        "sweeps": [describe_sweep(folder, summary) for folder, summary in sweeps.items()],
    }
    notes = [scrub(note) for note in dict.fromkeys(notes)]
    try:
        write_text(out, _page(content | {"notes": notes}))
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}.") from None
    return Report(out, notes)


def _page(content: dict[str, Any]) -> str:
    from plotly.offline import get_plotlyjs

    def read(name: str) -> str:
        return Path(__file__).with_name(name).read_text(encoding="utf-8")

    parts = {
        "style": read("page.css"),
        "plotly": get_plotlyjs(),
        "content": json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        "scripts": "\n".join(map(read, _SCRIPTS)),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], read("page.html"))
