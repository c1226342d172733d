"""How a stream splits itself."""

from torch.utils.data import get_worker_info

import foldwise as fw


def this_reader(cfg: fw.Config) -> tuple[int, int]:
    """This process's index among the loader workers of all ranks, and how many those are."""
    worker = get_worker_info()
    if worker is None:
        return cfg.rank, cfg.world_size
    return worker.id * cfg.world_size + cfg.rank, worker.num_workers * cfg.world_size
