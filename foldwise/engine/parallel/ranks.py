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
_LEAST_TIME_TO_JOIN = timedelta(minutes=10)
_MESSAGE_BYTES = 1024


class Ranks:
    """Until `join`, this process is the only rank, and no method waits.

    Messages go over gloo on the CPU, whatever carries the gradients.
    """

    def __init__(self) -> None:
        self.joined = False
        self.peer_lost = threading.Event()
        self._timed_group: Any = None  # times out as a training step does
        self._untimed_group: Any = None  # waits however long rank 0 scores or prepares
        self._liveness_group: Any = None  # only tells that a rank has died
        self._watcher: threading.Thread | None = None

    @property
    def rank(self) -> int:
        return int(os.environ.get("RANK", 0))

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    @property
    def count(self) -> int:
        if not self.joined:
            return 1
        return dist.get_world_size()

    def join(self, backend: str, timeout_seconds: float, on_peer_lost: Callable[[], None]) -> None:
        timeout = timedelta(seconds=timeout_seconds)
        store, rank, world_size = next(dist.rendezvous("env://", timeout=max(timeout, _LEAST_TIME_TO_JOIN)))
        store = dist.PrefixStore(_agree_on_attempt(store, rank, world_size), store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        self._timed_group = dist.new_group(backend="gloo", timeout=timeout)
        self.joined = True
        self._untimed_group = dist.new_group(backend="gloo", timeout=_FOREVER)
        self._liveness_group = dist.new_group(backend="gloo", timeout=_FOREVER)
        self._watcher = threading.Thread(target=self._watch_previous_rank, args=[on_peer_lost], daemon=True)
        self._watcher.start()

    def _watch_previous_rank(self, on_peer_lost: Callable[[], None]) -> None:
        """It sends only when it leaves in good order. If it dies, receiving fails."""
        try:
            dist.recv(torch.zeros(1), (self.rank - 1) % self.count, group=self._liveness_group)
        except RuntimeError:
            self.peer_lost.set()
            on_peer_lost()

    def leave(self) -> None:
        """Wait until every rank has come to a good end."""
        if not self.joined or self._watcher is None:
            return
        self.barrier()
        dist.send(torch.zeros(1), (self.rank + 1) % self.count, group=self._liveness_group)
        self._watcher.join()
        self.joined = False
        self._timed_group = self._untimed_group = self._liveness_group = None
        dist.destroy_process_group()

    def barrier(self) -> None:
        if self.joined:
            dist.barrier(group=self._untimed_group)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, on every rank. The others wait however long it takes."""
        box = [value]
        if self.joined:
            dist.broadcast_object_list(box, src=0, group=self._untimed_group)
        return box[0]

    def broadcast_in_step(self, value: Any, source: int) -> Any:
        box = [value]
        dist.broadcast_object_list(box, src=source, group=self._timed_group)
        return box[0]

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank. A small value takes a single collective, so this can run on each step."""
        if not self.joined:
            return [value]
        message = pickle.dumps(value)
        if len(message) > _MESSAGE_BYTES:
            message = b""  # no pickle starts with a zero, so the others can tell
        mine = torch.frombuffer(bytearray(message.ljust(_MESSAGE_BYTES, b"\0")), dtype=torch.uint8)
        received: list[Any] = [torch.empty_like(mine) for _ in range(self.count)]
        dist.all_gather(received, mine, group=self._timed_group)
        messages = [tensor.numpy().tobytes() for tensor in received]
        if all(message[0] for message in messages):
            return [pickle.loads(message) for message in messages]
        dist.all_gather_object(received, value, group=self._timed_group)
        return received

    def gather(
        self, items: list[Any], destination: int | None = None, keep: Callable[[Any], Any] = lambda item: item
    ) -> list[Any] | None:
        """All ranks' items in rank order: on every rank, or only on `destination` and None elsewhere.

        `destination` passes each item of another rank through `keep` as it arrives.
        """
        if not self.joined:
            return items
        if destination is None:
            by_rank: list[Any] = [None] * self.count
            dist.all_gather_object(by_rank, items, group=self._untimed_group)
            return [item for part in by_rank for item in part]
        if destination != self.rank:
            # Item by item, since a message is copied several times on its way.
            for message in [len(items), *items]:
                dist.send_object_list([message], destination, group=self._untimed_group)
            return None
        gathered = []
        for rank in range(self.count):
            if rank == destination:
                gathered += items
            else:
                count = self._receive(rank)
                gathered += [keep(self._receive(rank)) for _ in range(count)]
        return gathered

    def _receive(self, source: int) -> Any:
        box: list[Any] = [None]
        dist.recv_object_list(box, source, group=self._untimed_group)
        return box[0]


def _agree_on_attempt(store: Any, rank: int, world_size: int) -> str:
    """A key prefix that is new to this attempt.

    After a restart, torchrun's store still holds the dead processes' addresses, and machines count restarts apart.
    """
    nonce = uuid.uuid4().hex
    if rank > 0:
        store.set(f"hello/{rank}", nonce)
        attempt = store.get(f"attempt/{nonce}").decode()
        store.set(f"{attempt}/joined/{rank}", "")
        return attempt

    deadline = time.monotonic() + store.timeout.total_seconds()
    while True:
        late = [other for other in range(1, world_size) if not store.check([f"{nonce}/joined/{other}"])]
        if not late:
            return nonce
        if time.monotonic() > deadline:
            raise TimeoutError(f"The ranks {late} never joined.")
        for other in late:
            their_nonce = store.get(f"hello/{other}").decode()
            store.set(f"attempt/{their_nonce}", nonce)
        time.sleep(0.01)
