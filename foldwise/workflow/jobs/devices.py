"""Divide a machine among jobs, without importing torch."""

import os
import subprocess
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from foldwise.core.errors import UsageError, first_few
from foldwise.core.machine import cores_for_each


@dataclass(frozen=True)
class Slot:
    """Room for one job at a time. The default leaves the devices to the job."""

    gpus: tuple[str, ...] = ()
    ranks: int = 1
    threads: int | None = None

    def environment(self) -> dict[str, str]:
        variables = {}
        if self.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        if self.threads:
            variables["OMP_NUM_THREADS"] = os.getenv("OMP_NUM_THREADS", str(self.threads))
        return variables

    def launcher(self) -> list[str]:
        """What stands between `python` and the script."""
        if self.ranks == 1:
            return []
        return [
            "-m",
            "torch.distributed.run",
            f"--nproc_per_node={self.ranks}",
            "--local_addr=127.0.0.1",
            "--rdzv_backend=c10d",
            "--rdzv_endpoint=127.0.0.1:0",  # port 0 is a free one, so jobs never meet
            f"--rdzv_id={uuid.uuid4().hex}",
        ]


def visible_gpus() -> list[str]:
    """The GPUs, as CUDA_VISIBLE_DEVICES names them."""
    named = os.getenv("CUDA_VISIBLE_DEVICES")
    if named is not None:
        return [name for name in named.replace(" ", "").split(",") if name not in ("", "-1")]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    return [str(index) for index in range(count)]


def make_slots(
    first_gpu: int = 0, jobs: int | None = None, gpus: Sequence[int] | None = None, gpus_per_job: int = 1
) -> list[Slot]:
    """A slot for each `gpus_per_job` GPUs, from `first_gpu` (`cfg.gpu`) on, or one on the CPU.

    More `jobs` than that share the GPUs or the cores. On a CPU, `gpus_per_job` counts processes.
    """
    if gpus_per_job < 1 or (jobs is not None and jobs < 1):
        raise UsageError("--jobs and --gpus_per_job must be at least 1.")
    groups = _in_groups(_chosen_gpus(first_gpu, gpus), gpus_per_job)
    jobs = jobs or len(groups)
    threads = None
    if jobs > 1:
        threads = cores_for_each(jobs * gpus_per_job)
    return [Slot(groups[job % len(groups)], gpus_per_job, threads) for job in range(jobs)]


def _chosen_gpus(first_gpu: int, listed: Sequence[int] | None) -> list[str]:
    """The listed GPUs, or else all from `first_gpu` on. Empty for the CPU."""
    if first_gpu < 0:
        if listed:
            raise UsageError("--gpus names GPUs, but gpu is -1, which means the CPU.")
        return []
    visible = visible_gpus()
    if listed:
        _require_visible(listed, visible)
        return [visible[index] for index in dict.fromkeys(listed)]
    if visible:
        _require_visible([first_gpu], visible)
    return visible[first_gpu:]


def _require_visible(indices: Sequence[int], visible: list[str]) -> None:
    absent = [index for index in indices if not 0 <= index < len(visible)]
    if absent:
        raise UsageError(f"There is no GPU {first_few(absent)}: this machine shows {len(visible)}.")


def _in_groups(gpus: list[str], size: int) -> list[tuple[str, ...]]:
    """GPUs that fill no group stay idle. The CPU is one group with no GPU."""
    if not gpus:
        return [()]
    if len(gpus) < size:
        raise UsageError(f"--gpus_per_job is {size}, but there are only {len(gpus)} to use.")
    starts = range(0, len(gpus) - size + 1, size)
    return [tuple(gpus[start : start + size]) for start in starts]
