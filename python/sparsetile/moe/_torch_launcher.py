"""A torch.distributed group as a launcher.

The ranks meet in the group's store, which every back end has and which shows who is missing. Rows
on the CPU go through a Gloo group of their own, since a time-out closes all of one's connections.
"""

import ctypes
import time
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sparsetile._errors import Timeout, Unsupported
from sparsetile.moe._launchers import Launcher


class _Message(ctypes.Structure):
    _fields_ = (("peer", ctypes.c_int), ("data", ctypes.c_void_p), ("bytes", ctypes.c_size_t))


_Address, _Size, _Messages = ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(_Message)
_GATHER = ctypes.CFUNCTYPE(_Address, _Address, _Address, _Size)
_EXCHANGE = ctypes.CFUNCTYPE(_Address, _Messages, _Size, _Messages, _Size)
_TROUBLE_BYTES = 1024
# Once every rank has come, compiling kernels takes seconds, however short the group's time-out is.
_LEAST_SET_UP_SECONDS = 60


def _callback(signature: Any, function: Callable[..., None]) -> Any:
    """For the library to call. No exception can pass through it, so it gives the text of one."""
    text = ctypes.create_string_buffer(_TROUBLE_BYTES)

    def call(*arguments: Any) -> int | None:
        try:
            function(*arguments)
        except BaseException as error:
            text.value = (str(error) or repr(error)).encode("ascii", "replace")[: len(text) - 1]
            return ctypes.addressof(text)
        return None

    return signature(call)


def _wait_of(seconds: float) -> timedelta:
    """PyTorch takes 0 milliseconds to mean no limit."""
    return timedelta(seconds=max(seconds, 0.001))


def _silence(peers: Iterable[int], seconds: float) -> Timeout:
    names = " and ".join(f"rank {peer}" for peer in sorted(peers))
    return Timeout(f"{names} has gone, or did not answer within {seconds:g} s")


class _Peers:
    def __init__(self, group: Any, timeout: float) -> None:
        self.rank, self.ranks = group.rank(), group.size()
        self._timeout = timeout
        self._set_up_seconds = max(timeout, _LEAST_SET_UP_SECONDS)
        store = group.get_group_store()
        joins = store.add(f"sparsetile/joins/{self.rank}", 1)
        self._store = dist.PrefixStore(f"sparsetile/{joins}", store)
        self._gathers = 0
        self._gloo: Any = None

    def gather(self, mine: int, everyone: int, size: int) -> None:
        seconds = self._set_up_seconds if self._gathers else self._timeout
        self._gathers += 1
        keys = [f"{self._gathers}/{rank}" for rank in range(self.ranks)]
        self._store.set(keys[self.rank], ctypes.string_at(mine, size))
        try:
            self._store.wait(keys, _wait_of(seconds))
        except RuntimeError:
            if missing := [rank for rank, key in enumerate(keys) if not self._store.check([key])]:
                raise _silence(missing, seconds) from None
        ctypes.memmove(everyone, b"".join(self._store.multi_get(keys)), size * self.ranks)

    def connect(self) -> None:
        if not dist.is_gloo_available():
            raise Unsupported("join: this PyTorch has no Gloo, expected it for a group on the CPU")
        store = dist.PrefixStore("gloo", self._store)
        try:
            self._gloo = dist.ProcessGroupGloo(
                store, self.rank, self.ranks, _wait_of(self._set_up_seconds)
            )
        except RuntimeError as error:
            raise Timeout(f"join: Gloo could not connect the ranks: {error}") from None

    def exchange(self, sends: Any, send_count: int, receives: Any, receive_count: int) -> None:
        """Serves every peer even after one has failed, so that none blames this rank."""
        deadline = time.monotonic() + self._timeout
        started, failed = [], set()
        for start, messages in (
            (self._gloo.recv, receives[:receive_count]),
            (self._gloo.send, sends[:send_count]),
        ):
            tags: Counter[int] = Counter()
            for message in messages:
                memory = (ctypes.c_char * message.bytes).from_address(message.data)
                tensor = torch.frombuffer(memory, dtype=torch.uint8)
                tags[message.peer] += 1
                try:
                    started.append(
                        (message.peer, start([tensor], message.peer, tags[message.peer]))
                    )
                except RuntimeError:
                    failed.add(message.peer)
        for peer, work in started:
            try:
                work.wait(_wait_of(deadline - time.monotonic()))
            except RuntimeError:
                failed.add(peer)
        if failed:
            raise _silence(failed, self._timeout)


class TorchLauncher(Launcher):
    def __init__(self, group: Any, timeout: float) -> None:
        peers = self._peers = _Peers(group, timeout)
        self._callbacks = _callback(_GATHER, peers.gather), _callback(_EXCHANGE, peers.exchange)
        addresses = [_Address.from_buffer(callback).value for callback in self._callbacks]
        super().__init__((None, peers.rank, peers.ranks, *addresses))

    def connect(self) -> None:
        self._peers.connect()
