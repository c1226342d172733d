"""Several machines with a disk each. Rank 0 keeps the run, but after a restart it may be on another machine."""

import uuid

from foldwise.config.options import Config
from foldwise.core.console import say
from foldwise.core.files import atomic
from foldwise.engine.parallel import ranks
from foldwise.store.run_folder import RunFolder, fold_folder


def bring_runs_to_rank_0(cfg: Config) -> None:
    """Hand over the runs that this command could go on with, and that only another machine has."""
    if not any(ranks.exchange(cfg.rank > 0 and cfg.local_rank == 0)):
        return
    folder = fold_folder(cfg)
    here = [run.seed for run in RunFolder.all_in(folder)]
    known, token = ranks.share((here, f".shared_{uuid.uuid4().hex}"))
    if cfg.rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / token).touch()
    ranks.barrier()

    leaving, locks = [], []
    if cfg.rank and cfg.local_rank == 0 and not (folder / token).exists():
        for run in RunFolder.all_in(folder):
            wanted = run.seed == cfg.seed or (cfg.seed < 0 and not run.finished)
            if wanted and run.seed not in known and (lock := run.try_lock(wait=1)):
                leaving.append(run)
                locks.append(lock)
    # The manifest goes last: until it is there, rank 0 does not have the run.
    files = [file for run in leaving for file in run.files()]
    arrived = ranks.sync_across_gpus([(file.relative_to(folder), file.read_bytes()) for file in files], dst=0)
    if cfg.rank == 0:
        (folder / token).unlink()
        for name, content in arrived:
            with atomic(folder / name) as partial:
                partial.write_bytes(content)
        if arrived:
            say("The run was on another machine's disk, and has moved here.")
    ranks.barrier()
    for run, lock in zip(leaving, locks, strict=True):
        run.move_aside(run.entries())
        lock.release()
