"""TensorBoard event files, one for each start of the run.

torch's SummaryWriter would import torch, and TensorBoard's EventFileWriter imports TensorFlow where that is installed.
"""

import json
import textwrap
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.summary.writer.record_writer import RecordWriter

from foldwise.sync.trackers.base import Point, Tracker, is_picture

_LONGEST_TEXT = 100_000


class Client(Tracker):
    def open(self) -> None:
        file = self.folder / f"events.out.tfevents.{time.time():.6f}"
        self._records = RecordWriter(file.open("wb"))
        self._write(file_version="brain.Event:2")

        # TensorBoard forgets the steps from a START on, so those that a resumed run takes again show their new values.
        sent = self.memory.sent
        purge_step = int(min(self.run.step, sent.get("lr", -1) + 1))
        self._write(step=purge_step, session_log=SessionLog(status=SessionLog.START))
        for key, step in sent.items():
            sent[key] = min(step, purge_step - 1)

        options = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in self.config.items()]
        self.send([Point(purge_step, "config", "\n".join(options))])

    def send(self, points: list[Point]) -> None:
        summaries: dict[int, Any] = defaultdict(Summary)
        for step, key, value in points:
            summary = summaries[int(step)]
            if isinstance(value, Path):
                _add_file(summary, key, value)
            elif isinstance(value, str):
                _add_text(summary, key, value)
            else:
                summary.value.add(tag=key, simple_value=value)
        for step, summary in summaries.items():
            self._write(step=step, summary=summary)
        self._records.flush()

    def close(self, finished: bool) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _add_text(summary: Any, key: str, text: str) -> None:
    entry = summary.value.add(tag=key)
    entry.metadata.plugin_data.plugin_name = "text"
    entry.tensor.dtype = DT_STRING
    block = textwrap.indent(text[:_LONGEST_TEXT], "    ")  # or it would be read as Markdown
    entry.tensor.string_val.append(block.encode(errors="replace"))


def _add_file(summary: Any, key: str, file: Path) -> None:
    """A picture or a text is shown, and any other file is named."""
    if file.suffix == ".txt":
        _add_text(summary, key, file.read_text("utf-8", "replace"))
        return
    if not is_picture(file):
        _add_text(summary, key, str(file))
        return
    try:
        with Image.open(file) as picture:
            width, height = picture.size
    except OSError:
        _add_text(summary, key, str(file))
        return
    summary.value.add(tag=key, image=Summary.Image(encoded_image_string=file.read_bytes(), width=width, height=height))
