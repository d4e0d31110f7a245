"""The MoE example and groups of processes, under their real launchers."""

import os
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import sparsetile as st

HERE = Path(__file__).parent
EXAMPLE = str(HERE.parents[1] / "examples" / "moe_layer.py")
ON_THIS_HOST = {
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
}
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


def example_after(statement):
    """The example as a command, in an interpreter that first runs `statement`."""
    source = f"import os, runpy, sys; {statement}; runpy.run_path({EXAMPLE!r}, run_name='__main__')"
    return [sys.executable, "-c", source, "--nodes=2"]


def lines_of(command):
    environment = os.environ | ON_THIS_HOST
    run = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return sorted(line for line in run.stdout.splitlines() if line.endswith(("correct", "passed")))


def test_mpi_processes_give_the_bits_of_threads():
    if not (shutil.which("mpirun.openmpi") and find_spec("mpi4py")):
        pytest.skip("needs Open MPI and mpi4py")
    # As for a user without PyTorch, which would take each process seconds to import.
    example = example_after("sys.modules['torch'] = None")
    lines = lines_of(
        ["mpirun.openmpi", "-n", "4", "--oversubscribe", "--bind-to", "none", *example]
    )
    assert len(lines) == 4
    assert lines == lines_of(example)


def test_the_example_notices_wrong_weights(monkeypatch):
    dispatch = st.moe.Rank.dispatch
    monkeypatch.setattr(
        st.moe.Rank, "dispatch", lambda rank, x, ids, w: dispatch(rank, x, ids, w[:, ::-1])
    )
    with pytest.raises(AssertionError, match="is off by"):
        runpy.run_path(EXAMPLE)["main"](["--ranks=2"])


@pytest.mark.gpu
def test_ipc_and_nccl_give_the_bits_of_threads(capsys):
    example = example_after("os.environ['NCCL_HOSTID'] = 'rank' + os.environ['RANK']")
    lines = lines_of([*TORCHRUN, "--no-python", *example, "--device=cuda"])
    runpy.run_path(EXAMPLE)["main"](["--nodes=2", "--device=cuda"])
    assert len(lines) == 4
    assert lines == capsys.readouterr().out.splitlines()


@pytest.mark.gpu
def test_four_processes_on_one_card():
    checks = ["check_groups", "check_normal_mode", "check_graph_modes"]
    assert len(lines_of([*TORCHRUN, str(HERE / "moe_process.py"), *checks])) == 4 * len(checks)
