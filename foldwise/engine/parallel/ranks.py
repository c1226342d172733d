"""The processes of one run, and what they tell each other apart from gradients."""

import os
import pickle
import threading
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_FOREVER = timedelta(days=365)
_MESSAGE_BYTES = 1024

# Messages go over gloo on the CPU, whatever carries the gradients. "steps" times out like a training step;
# "patient" waits however long rank 0 scores or prepares; "lifeline" only tells that a rank has died.
_groups: dict[str, Any] = {}
_watcher: list[threading.Thread] = []
peer_lost = threading.Event()


def join(backend: str, timeout: float, on_peer_lost: Callable[[], None]) -> None:
    wait = timedelta(seconds=timeout)
    store, rank, world = next(dist.rendezvous("env://", timeout=max(wait, timedelta(minutes=10))))
    store = dist.PrefixStore(_agree_on_attempt(store, rank, world), store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=wait)
    for name, patience in (("steps", wait), ("patient", _FOREVER), ("lifeline", _FOREVER)):
        _groups[name] = dist.new_group(backend="gloo", timeout=patience)

    def watch() -> None:
        try:
            dist.recv(torch.zeros(1), (rank - 1) % world, group=_groups["lifeline"])
        except RuntimeError:
            peer_lost.set()
            on_peer_lost()

    _watcher.append(threading.Thread(target=watch, daemon=True))
    _watcher[0].start()


def _agree_on_attempt(store: Any, rank: int, world: int) -> str:
    """A key prefix that is new to this attempt.

    After a restart, torchrun's store still holds the dead processes' addresses, and machines count restarts apart.
    """
    mine = uuid.uuid4().hex
    if rank:
        store.set(f"hello/{rank}", mine)
        attempt = store.get(f"attempt/{mine}").decode()
        store.set(f"{attempt}/joined/{rank}", "")
        return attempt
    deadline = time.monotonic() + store.timeout.total_seconds()
    while late := [other for other in range(1, world) if not store.check([f"{mine}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The ranks {late} never joined.")
        for other in late:
            store.set(f"attempt/{store.get(f'hello/{other}').decode()}", mine)
        time.sleep(0.01)
    return mine


def leave() -> None:
    """Wait until every rank has come to a good end."""
    if not _groups:
        return
    barrier()
    dist.send(torch.zeros(1), (dist.get_rank() + 1) % dist.get_world_size(), group=_groups["lifeline"])
    _watcher.pop().join()
    _groups.clear()
    dist.destroy_process_group()


def joined() -> bool:
    return bool(_groups)


def own_rank() -> int:
    return int(os.environ.get("RANK", 0))


def barrier() -> None:
    if _groups:
        dist.barrier(group=_groups["patient"])


def share(value: Any) -> Any:
    """Rank 0's value, on every rank. The others wait however long it takes."""
    box = [value]
    if _groups:
        dist.broadcast_object_list(box, src=0, group=_groups["patient"])
    return box[0]


def share_from(rank: int, value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, src=rank, group=_groups["steps"])
    return box[0]


def exchange(value: Any) -> list[Any]:
    """Every rank's value, on every rank. A small value takes a single collective, so this can run on each step."""
    if not _groups:
        return [value]
    message = pickle.dumps(value)
    fitting = message if len(message) <= _MESSAGE_BYTES else b""
    mine = torch.frombuffer(bytearray(fitting.ljust(_MESSAGE_BYTES, b"\0")), dtype=torch.uint8)
    received: list[Any] = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(received, mine, group=_groups["steps"])
    messages = [tensor.numpy().tobytes() for tensor in received]
    if all(message[0] for message in messages):
        return [pickle.loads(message) for message in messages]
    dist.all_gather_object(received, value, group=_groups["steps"])
    return received


def sync_across_gpus(value: Any, world_size: int | None = None, dst: int | None = None) -> Any:
    """Join every rank's tensor (along its first dimension) or list, in rank order. Their lengths may differ.

    Every rank gets the whole, or with `dst` only that rank, and the others None.
    """
    ranks = dist.get_world_size() if _groups else 1
    if world_size not in (None, ranks):
        raise ValueError(f"world_size is {world_size}, but the run has {ranks} rank(s).")
    is_tensor = isinstance(value, torch.Tensor)
    if not _groups:
        return torch.atleast_1d(value) if is_tensor else list(value)
    mine = torch.atleast_1d(value.detach().to("cpu", copy=True)) if is_tensor else list(value)
    parts: list[Any] = [None] * ranks
    if dst is None:
        dist.all_gather_object(parts, mine, group=_groups["patient"])
    elif dst != dist.get_rank():
        _send([mine] if is_tensor else mine, dst)
        return None
    else:
        received = {rank: _receive(rank) for rank in range(ranks) if rank != dst}
        parts = [mine if rank == dst else received[rank][0] if is_tensor else received[rank] for rank in range(ranks)]
    if is_tensor:
        return torch.cat([part for part in parts if len(part)] or parts[:1]).to(value.device)
    return [item for part in parts for item in part]


def _send(items: Any, dst: int) -> None:
    """Item by item, since a message is copied several times on its way."""
    for item in (len(items), *items):
        dist.send_object_list([item], dst, group=_groups["patient"])


def _receive(src: int) -> list[Any]:
    def one() -> Any:
        box: list[Any] = [None]
        dist.recv_object_list(box, src, group=_groups["patient"])
        return box[0]

    return [one() for _ in range(one())]
