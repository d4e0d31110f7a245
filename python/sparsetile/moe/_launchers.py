"""The processes of a group, as `mpirun` or `torchrun` started them."""

import sys
from typing import Any

from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._operation import Scalars
from sparsetile._scalars import real
from sparsetile.moe._options import DEFAULT_TIMEOUT

_LONGEST_TIMEOUT = 1e6


class Launcher:
    """What the binding needs to reach the other processes. It must outlive the rank."""

    def __init__(self, scalars: Scalars) -> None:
        self.scalars = scalars

    def connect(self) -> None:
        """Follows the joining of a group on the CPU."""


def _usable(timeout: Any) -> float:
    """A rank with a bad timeout must still tell the others that it cannot join."""
    try:
        seconds = real("join", "timeout", timeout)
    except InvalidArgument:
        return DEFAULT_TIMEOUT
    return seconds if 0 < seconds <= _LONGEST_TIMEOUT else DEFAULT_TIMEOUT


def launcher_of(group: Any, timeout: Any) -> Launcher:
    mpi, distributed = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if mpi and isinstance(group, mpi.Comm):
        if not group:
            raise InvalidArgument("join: group is COMM_NULL, expected one that holds this process")
        if mpi.Is_finalized() or not mpi.Is_initialized():
            raise InvalidArgument("join: MPI is not running, expected a call before Finalize")
        return Launcher((group.py2f(), _usable(timeout)))
    if distributed and distributed.is_available():
        if group is None:
            if not distributed.is_initialized():
                raise InvalidArgument("join: group is None, expected init_process_group first")
            group = distributed.group.WORLD
        if isinstance(group, distributed.ProcessGroup):
            from sparsetile.moe._torch_launcher import TorchLauncher

            return TorchLauncher(group, _usable(timeout))
    expected = "a torch.distributed group that holds this process, or an mpi4py communicator"
    raise wrong_type("join", "group", group, expected)
