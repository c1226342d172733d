"""`profile_steps`: a torch.profiler trace of a few steps, with the wait for their data."""

from typing import Any

import torch

from foldwise.core.console import say, warn_if_not_saved
from foldwise.core.files import atomic
from foldwise.store.run_folder import RunFolder

_WARM_UP_STEPS = 5


class Profiler:
    def __init__(self, folder: RunFolder, steps: int, steps_done: int, total_steps: int | None) -> None:
        self._path = folder.file("profile", ".json")
        self._first = steps_done + _WARM_UP_STEPS
        if total_steps:
            self._first = max(steps_done, min(self._first, total_steps - steps))
        self._last = self._first + steps
        self._profile: Any = None

    def between_steps(self, steps_done: int, ending: bool) -> None:
        if self._profile:
            if ending or steps_done >= self._last:
                self.stop(steps_done)
            else:
                self._profile.step()
        elif steps_done == self._first and not ending:
            with warn_if_not_saved("The profile"):
                always = torch.profiler.ProfilerAction.RECORD  # a schedule is what marks the steps in the trace
                profile = torch.profiler.profile(record_shapes=True, schedule=lambda _: always)
                profile.step_num = steps_done + 1
                profile.start()
                self._profile = profile

    def stop(self, steps_done: int) -> None:
        profile, self._profile = self._profile, None
        if profile:
            with warn_if_not_saved("The profile"):
                profile.stop()
                with atomic(self._path) as partial:
                    profile.export_chrome_trace(str(partial))
                say(f"Steps {self._first + 1} to {steps_done} are profiled in {self._path}. Open it in Perfetto.")
