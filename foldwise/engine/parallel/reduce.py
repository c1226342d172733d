"""A mean of the ranks' gradients that repeats bit for bit."""

from typing import Any

import torch
import torch.distributed as dist


def mean_in_rank_order(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A hook for DDP. An all-reduce's order of summing depends on the buckets, which a resume rearranges."""
    gradient = bucket.buffer()
    parts = [torch.empty_like(gradient) for _ in range(dist.get_world_size())]

    def average(gathered: torch.futures.Future[Any]) -> torch.Tensor:
        gathered.wait()  # raises if the gathering failed
        return gradient.copy_(sum(parts[1:], parts[0]) / len(parts))

    return dist.all_gather(parts, gradient, async_op=True).get_future().then(average)
