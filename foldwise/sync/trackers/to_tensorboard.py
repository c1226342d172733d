"""TensorBoard event files, one for each start of the run. They are written without torch, which is slow to import."""

import json
import struct
import textwrap
import time
from pathlib import Path
from typing import Any

import google_crc32c
from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from foldwise.sync.trackers import Point, Tracker, is_picture

_LONGEST_TEXT = 100_000


class Client(Tracker):
    def open(self) -> None:
        file = self.job.home / f"events.out.tfevents.{time.time():.6f}"
        self._records = file.open("wb")
        self._write(file_version="brain.Event:2")
        # TensorBoard can forget, so the steps that a resumed run takes again show their new values.
        sent = self.memory["sent"]
        again_from = int(min(self.job.step, sent.get("lr", -1) + 1))
        self._write(step=again_from, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
        sent |= {key: min(step, again_from - 1) for key, step in sent.items()}
        config = "\n".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in self.config.items())
        self.send([Point(again_from, "config", config)])

    def send(self, points: list[Point]) -> None:
        by_step: dict[int, Any] = {}
        for step, key, value in points:
            if int(step) not in by_step:
                by_step[int(step)] = summary_pb2.Summary()
            _add(by_step[int(step)], key, value)
        for step, summary in by_step.items():
            self._write(step=step, summary=summary)
        self._records.flush()

    def close(self, finished: bool) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        """A TFRecord. TensorBoard's own writer takes its checksums in pure Python, at several times the cost."""
        event = event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
        length = struct.pack("<Q", len(event))
        self._records.write(length + _checksum(length) + event + _checksum(event))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _add(summary: Any, key: str, value: float | str | Path) -> None:
    if isinstance(value, float):
        summary.value.add(tag=key, simple_value=value)
    elif isinstance(value, str):
        entry = summary.value.add(tag=key)
        entry.metadata.plugin_data.plugin_name = "text"
        entry.tensor.dtype = types_pb2.DT_STRING
        block = textwrap.indent(value[:_LONGEST_TEXT], "    ")  # or it would be read as Markdown
        entry.tensor.string_val.append(block.encode(errors="replace"))
    elif is_picture(value):
        try:
            with Image.open(value) as picture:
                size = {"width": picture.width, "height": picture.height}
        except OSError:
            return _add(summary, key, str(value))
        summary.value.add(tag=key, image=summary_pb2.Summary.Image(encoded_image_string=value.read_bytes(), **size))
    else:
        _add(summary, key, value.read_text("utf-8", "replace") if value.suffix == ".txt" else str(value))
