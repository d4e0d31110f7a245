"""The package in its process: imports, threads, forks, settings and the command."""

import re
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import sparsetile as st
from support import assert_same_bits, converted, make_case, run_python, to_numpy


def test_importing_loads_no_array_library():
    run_python("""
        import sparsetile, sparsetile.compat.flash_mla
        assert not {"torch", "numpy", "jax", "cupy", "tvm_ffi"} & set(sys.modules)
    """)


def test_numpy_alone_is_enough():
    run_python("""
        sys.modules.update(dict.fromkeys(["torch", "jax", "cupy", "ml_dtypes"]))
        import numpy as np, sparsetile as st

        kv = np.arange(12, dtype=np.float32).reshape(3, 4)
        state = st.sparse_mla(np.zeros((1, 2, 4), np.float32), kv, np.array([[0, 2]]), value_dim=3)
        out, lse = st.merge_states([state, state])
        np.testing.assert_allclose(out, np.full((1, 2, 3), [4, 5, 6]), rtol=1e-6)
        np.testing.assert_allclose(lse, np.full((1, 2), np.log(4)), rtol=1e-6)
    """)


def test_forked_children_do_not_hang():
    run_python("""
        import os, signal, torch, sparsetile as st
        from support import converted, make_case, to_numpy

        def call():
            return st.sparse_mla(**case)[0].tobytes()

        def holds_in_child(check):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if check() else 1)
            return os.waitpid(child, 0)[1] == 0

        case = converted(make_case(queries=64), to_numpy)
        torch.set_num_threads(2)
        torch.ones(2**22).exp()  # PyTorch starts the OpenMP threads, before the library loads.
        assert holds_in_child(call)
        st.set_threads(2)
        expected = call()
        assert holds_in_child(lambda: call() == expected)
    """)


def test_python_runs_while_the_cpu_works(restored_threads):
    st.set_threads(1)
    case = converted(make_case(dtype=torch.float32, queries=256, heads=64, picks=512), to_numpy)
    out = np.full((256, 64, 512), np.nan, np.float32)
    worker = threading.Thread(target=st.sparse_mla, kwargs=case | {"out": out})
    worker.start()
    saw_half_done = False
    while worker.is_alive() and not saw_half_done:
        saw_half_done = 0 < np.isnan(out[:, 0, 0]).sum() < 256
    worker.join()
    assert saw_half_done


def test_set_threads(restored_threads):
    case, results = make_case(queries=32), []
    for threads in (1, np.int64(3)):
        st.set_threads(threads)
        assert st.info()["cpu"]["threads"] == threads
        results.append(st.sparse_mla(**case))
    assert_same_bits(*results)
    for threads in (-1, 2**32 + 1, 2**70, 1.5, None):
        with pytest.raises(st.InvalidArgument, match=r"^set_threads: "):
            st.set_threads(threads)
    assert st.info()["cpu"]["threads"] == 3


def test_info_gives_a_reason_when_there_is_no_gpu():
    cuda = st.info()["cuda"]
    assert cuda["available"] is (cuda["reason"] == "")
    assert st.info()["cpu"]["simd_target"]


@pytest.mark.gpu
def test_info_lists_the_cards():
    card, expected = st.info()["cuda"]["cards"][0], torch.cuda.get_device_properties(0)
    assert card["name"] == expected.name
    assert card["multiprocessors"] == expected.multi_processor_count


@pytest.mark.parametrize("architecture", ["hopper", 90])
def test_precompile_refuses_what_is_no_architecture(architecture):
    with pytest.raises(st.Error, match=r"^precompile: "):
        st.precompile(architecture)


@pytest.mark.gpu
def test_precompile_fills_the_cache():
    assert 0 < st.precompile() <= len(list(Path(st.info()["cuda"]["cache_dir"]).iterdir()))


def test_the_command_is_the_same_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", st.__version__)
    script = Path(sysconfig.get_path("scripts"), "sparsetile")
    for command in [[sys.executable, "-m", "sparsetile"]] + [[script]] * script.exists():
        assert st.__version__ in subprocess.check_output([*command, "--version"], text=True)
        assert subprocess.run([*command, "run"], capture_output=True, check=False).returncode == 2
