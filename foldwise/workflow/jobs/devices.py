"""Divide a machine among jobs, without importing torch."""

import os
import subprocess
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from foldwise.core.errors import UsageError, first_few


@dataclass(frozen=True)
class Slot:
    """Room for one job at a time. The default leaves the devices to the job."""

    gpus: tuple[str, ...] = ()
    ranks: int = 1
    threads: int | None = None

    def environment(self) -> dict[str, str]:
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}
        threads = {"OMP_NUM_THREADS": os.getenv("OMP_NUM_THREADS", str(self.threads))} if self.threads else {}
        return devices | threads

    def launcher(self) -> list[str]:
        """What stands between `python` and the script. Port 0 is a free one, so jobs never meet."""
        if self.ranks == 1:
            return []
        meeting = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", f"--rdzv_id={uuid.uuid4().hex}"]
        return ["-m", "torch.distributed.run", f"--nproc_per_node={self.ranks}", "--local_addr=127.0.0.1", *meeting]


def visible_gpus() -> list[str]:
    """The GPUs, as CUDA_VISIBLE_DEVICES names them."""
    if (named := os.getenv("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in named.replace(" ", "").split(",") if name not in ("", "-1")]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def make_slots(
    first_gpu: int = 0, jobs: int | None = None, gpus: Sequence[int] | None = None, gpus_per_job: int = 1
) -> list[Slot]:
    """A slot for each `gpus_per_job` GPUs, from `first_gpu` (`cfg.gpu`) on, or one on the CPU.

    More `jobs` than that share the GPUs or the cores. On a CPU, `gpus_per_job` counts processes.
    """
    if gpus_per_job < 1 or (jobs is not None and jobs < 1):
        raise UsageError("--jobs and --gpus_per_job must be at least 1.")
    if gpus and first_gpu < 0:
        raise UsageError("--gpus names GPUs, but gpu is -1, which means the CPU.")
    visible = visible_gpus() if first_gpu >= 0 else []
    if absent := [index for index in gpus or [first_gpu][: len(visible)] if not 0 <= index < len(visible)]:
        raise UsageError(f"There is no GPU {first_few(absent)}: this machine shows {len(visible)}.")
    chosen = [visible[index] for index in dict.fromkeys(gpus)] if gpus else visible[max(first_gpu, 0) :]
    if 0 < len(chosen) < gpus_per_job:
        raise UsageError(f"--gpus_per_job is {gpus_per_job}, but there are only {len(chosen)} to use.")
    groups = list(zip(*[iter(chosen)] * gpus_per_job, strict=False)) or [()]
    jobs = jobs or len(groups)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = max(1, cores // (jobs * gpus_per_job)) if jobs > 1 else None
    return [Slot(groups[job % len(groups)], gpus_per_job, threads) for job in range(jobs)]
