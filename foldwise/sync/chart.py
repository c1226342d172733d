"""Line charts as PNG files, drawn by matplotlib in a process of its own.

That process imports matplotlib while the run trains, and shares no backend or rcParams with the user's code.
"""

import io
import os
import queue
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from foldwise.core.errors import FoldwiseError
from foldwise.sync.follower import Channel, Exited, Follower

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANEL_WIDTH = 440  # in pixels, as are the next five
_HEIGHT = 380
_LEFT = 72
_RIGHT = 22
_TOP = 88
_BOTTOM = 46
_DPI = 100
_MOST_DOTS = 40
_RATIO_FOR_A_LOG_SCALE = 30
_ROUND_NUMBERS = [1, 2, 5, 10]
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # a metric named $a$ stays that
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-8, 8),  # beyond these, a power of ten stands where the legend does
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e5e9ef",
}


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Panel:
    title: str
    lines: list[Line]
    may_be_log: bool = False


@dataclass(frozen=True)
class Chart:
    """Panels side by side, over one range of steps."""

    title: str
    panels: list[Panel]


class ChartProcess:
    """Draws one chart. Build it long before that is needed."""

    def __init__(self) -> None:
        self._replies: queue.SimpleQueue[bytes | str | Exited] = queue.SimpleQueue()
        self._process = Follower("chart", _main, self._replies.put)

    def draw(self, chart: Chart, seconds: float) -> bytes:
        self._process.send(chart)
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            raise FoldwiseError(f"matplotlib did not draw it in {seconds:g} seconds") from None
        if isinstance(reply, Exited):
            raise FoldwiseError(f"matplotlib's process ended (status {reply.status})")
        if isinstance(reply, str):
            raise FoldwiseError(reply)
        return reply

    def kill(self) -> None:
        self._process.kill()


def _main(channel: Channel) -> None:
    """Replies with the PNG, or with the cause of a failure."""
    try:
        os.environ["MPLBACKEND"] = "agg"  # the import fails on a notebook's backend that is not installed
        import matplotlib.backends.backend_agg
        import matplotlib.figure

        matplotlib.rcdefaults()  # not those of a matplotlibrc
        channel.send(draw_png(channel.receive()))
    except Exception as error:
        channel.send(f"{type(error).__name__}: {error}")


def draw_png(chart: Chart) -> bytes:
    from matplotlib import rc_context
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    width = _PANEL_WIDTH * len(chart.panels)
    last_step = max(line.x.max() for panel in chart.panels for line in panel.lines)
    png = io.BytesIO()
    with rc_context(_STYLE):
        figure = Figure(figsize=(width / _DPI, _HEIGHT / _DPI), dpi=_DPI)
        figure.text(14 / width, 1 - 12 / _HEIGHT, chart.title, fontsize=12, va="top")
        for number, panel in enumerate(chart.panels):
            # Placed by hand, since an automatic layout draws everything twice.
            left = (number * _PANEL_WIDTH + _LEFT) / width
            across = (_PANEL_WIDTH - _LEFT - _RIGHT) / width
            axes = figure.add_axes((left, _BOTTOM / _HEIGHT, across, (_HEIGHT - _TOP - _BOTTOM) / _HEIGHT))
            _draw_panel(axes, panel, max(last_step, 1))
        FigureCanvasAgg(figure).print_png(png, pil_kwargs={"compress_level": 1})
    return png.getvalue()


def _draw_panel(axes: "Axes", panel: Panel, last_step: float) -> None:
    from matplotlib.ticker import MaxNLocator, NullLocator

    labelled = {}
    for line in panel.lines:
        known = np.isfinite(line.y)
        (drawn,) = axes.plot(line.x[known], line.y[known], color=line.colour, linewidth=1.5, markersize=4)
        if known.sum() <= _MOST_DOTS:
            drawn.set_marker("o")
        if line.label:
            labelled[drawn] = line.label

    title = panel.title
    if panel.may_be_log and _spans_magnitudes(panel):
        title += " (log scale)"
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # its own labels are mathtext
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=_ROUND_NUMBERS))
    axes.set_title(title, loc="left", y=1.12, fontsize=11)
    axes.set_xlim(-0.01 * last_step, 1.02 * last_step)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=_ROUND_NUMBERS))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("step")

    if labelled:
        # The labels are set afterwards, since `legend` leaves out one that starts with an underscore.
        blanks = [""] * len(labelled)
        legend = axes.legend(
            list(labelled), blanks, loc=(0, 1.02), ncols=4, frameon=False, fontsize=8, handlelength=1, columnspacing=1
        )
        for text, label in zip(legend.get_texts(), labelled.values(), strict=True):
            text.set_text(label)


def _spans_magnitudes(panel: Panel) -> bool:
    values = np.concatenate([line.y for line in panel.lines])
    values = values[np.isfinite(values)]
    return len(values) > 0 and 0 < _RATIO_FOR_A_LOG_SCALE * values.min() < values.max()
