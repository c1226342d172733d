"""Where the time goes. The host's clock is read at the end of each phase, and no GPU is ever waited for."""

import os
from collections.abc import Mapping
from time import perf_counter

from foldwise.config.options import Config
from foldwise.core.console import say
from foldwise.engine.process.cuda import GpuSamples, is_cuda
from foldwise.engine.process.memory import peak_megabytes
from foldwise.store.log import PHASES

_COMPUTE = ("forward", "backward", "update")
_STEPS_BETWEEN_SAMPLES = 17  # a prime, so that it keeps in step with nothing
_LOADER_SHARE, _LOADER_SECONDS = 0.3, 5.0


class Stopwatch:
    """`lap(phase)` books the time since the lap before."""

    def __init__(self, cfg: Config) -> None:
        self._cfg = cfg
        self._gpu = GpuSamples(cfg.device, _COMPUTE) if is_cuda(cfg.device) and cfg.rank == 0 else None
        self._steps, self._loader_named, self._warm_up = 0, False, 0.0
        self._last = perf_counter()
        self.restart()

    def restart(self) -> None:
        self._seconds, self._samples, self._warm_up = dict.fromkeys(PHASES, 0.0), 0, 0.0
        if self._gpu:
            self._gpu.restart()

    def lap(self, phase: str) -> None:
        now = perf_counter()
        self._seconds[phase] += now - self._last
        self._last = now
        if self._gpu:
            self._gpu.lap(phase)

    def skip(self) -> None:
        self._last = perf_counter()

    def begin_step(self, samples: int) -> None:
        """When the step's batches have arrived."""
        self.lap("data")
        self._samples += samples
        self._steps += 1
        if self._steps == 1:
            self._warm_up = self._seconds["data"]  # starting the workers is not their pace
        elif self._steps % _STEPS_BETWEEN_SAMPLES == 2:
            self.name_a_slow_loader()
            if self._gpu:
                self._gpu.sample()

    def name_a_slow_loader(self) -> None:
        cfg, waited = self._cfg, self._seconds["data"] - self._warm_up
        if cfg.rank or self._loader_named or waited < _LOADER_SECONDS:
            return
        share = waited / (waited + sum(self._seconds[phase] for phase in _COMPUTE))
        if share >= _LOADER_SHARE:
            self._loader_named = True
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            cores = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
            advice = (
                f"Raise num_workers from {cfg.num_workers} towards {cores}, the cores that each process has."
                if cfg.num_workers < cores
                else f"num_workers ({cfg.num_workers}) uses every core, so make the dataset's items cheaper to load."
            )
            say(f"The loader is the bottleneck: training waits for data {share:.0%} of the time. {advice}")

    def figures(self) -> dict[str, float]:
        """Since the restart: each phase's seconds and the pace. Memory peaks are those of the whole process."""
        figures = dict(self._seconds)
        training = sum(figures[phase] for phase in ("data", *_COMPUTE))
        figures |= {"samples": self._samples, "samples_per_second": self._samples / max(training, 1e-9)}
        if peak := peak_megabytes():
            figures["peak_memory_mb"] = peak
        return figures | (self._gpu.figures(figures) if self._gpu else {})


def in_words(figures: Mapping[str, float]) -> str:
    total = max(sum(figures[phase] for phase in PHASES), 1e-9)
    words = [", ".join(f"{phase} {figures[phase] / total:.0%}" for phase in PHASES)]
    facts = {
        "samples_per_second": "{:,.1f} samples/s",
        "trainable_parameters": "{:,} trainable parameters",
        "peak_memory_mb": "peak memory {:,.0f} MB",
        "peak_gpu_memory_mb": "on the GPU {:,.0f} MB",
        "gpu_utilisation": "GPU utilisation {:.0f}%",
    }
    return "; ".join(words + [form.format(figures[key]) for key, form in facts.items() if key in figures])
