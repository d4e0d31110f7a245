"""Bad input gets one line and status 2, and leaves an existing output as it was."""

import os
from pathlib import Path

import numpy as np
import pytest
from cli_arrays import OUTPUT, RUN, make_inputs, save_npy

CPU = (*RUN, "--device", "cpu")


@pytest.fixture
def inputs(cli):
    Path(OUTPUT).write_bytes(b"an earlier result")
    return save_npy(make_inputs())


@pytest.mark.parametrize(
    ("name", "array", "cause"),
    [
        ("q", np.zeros((5, 16, 576), np.int16), "q has type int16, expected bfloat16"),
        ("q", np.zeros(4, np.complex64), "q has type <c8"),
        ("q", np.array([None]), "q has type |O"),
        ("q", np.zeros(4, [("a", "f4")]), "structured array"),
        ("q", np.zeros((1,) * 9), "q has 9 dimensions"),
        ("q", np.zeros(()), "q has shape []"),
        ("q", np.zeros((2**40, 16, 0)), "head size"),
        ("kv", np.zeros((40, 1, 512)), "head size 512, expected 576"),
        ("indices", np.zeros((5, 1, 12)), "indices has type float64, expected an integer type"),
        ("indices", np.zeros((4, 1, 12), int), "query count 4, expected 5"),
        ("lengths", np.zeros(6, int), "lengths has shape [6]"),
        ("sink", np.zeros(16, bool), "sink has type |b1"),
    ],
)
def test_a_wrong_tensor(cli, inputs, name, array, cause):
    cli.refuse(cause, *CPU, *{*inputs, *save_npy({name: array})})


@pytest.mark.parametrize("kept", [0, 5, 7, 9, 60, 400, -1])
def test_truncated_files(cli, inputs, kept):
    Path("q.npy").write_bytes(Path("q.npy").read_bytes()[:kept])
    cli.refuse(
        "q.npy: is not an npy file" if 0 <= kept < 6 else "q.npy: is truncated", *CPU, *inputs
    )

    content = pytest.importorskip("safetensors.numpy").save(make_inputs())
    Path("in.safetensors").write_bytes(content[:kept])
    cli.refuse("in.safetensors: is truncated", *CPU, "in.safetensors")


def test_inputs_that_are_not_what_they_should_be(cli, inputs):
    Path("folder").mkdir()
    os.mkfifo("pipe")
    Path("notes.txt").write_text("These are not tensors.")
    np.savez("all.npz", **make_inputs())
    np.save("weights.npy", np.zeros(3))
    for argument, cause in [
        ("absent", "absent: cannot read: No such file"),
        ("two\nlines", "two lines: cannot read"),
        ("folder", "folder: is a directory"),
        ("pipe", "pipe: is a pipe"),
        ("notes.txt", "notes.txt: is not a safetensors file"),
        ("all.npz", "all.npz: is a zip archive"),
        ("weights.npy", "weights.npy: an npy file needs a name"),
        ("lenghts=q.npy", "'lenghts' is not one of the names"),
        ("sink=", "names no file"),
        ("kv=q.npy", "'kv' is given twice"),
    ]:
        cli.refuse(cause, *CPU, *inputs, argument)


def test_a_missing_tensor(cli, inputs):
    cli.refuse("tensor 'indices' is missing; the inputs hold kv, q", *CPU, *inputs[:2])


def test_an_offset_given_twice(cli, inputs):
    offset = save_npy({"q_offset": np.array(1)})
    cli.refuse("q_offset is given twice", *CPU, *inputs, *offset, "--causal", "--q-offset", 1)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("absent/out", "cannot write: No such file"),
        (".", "cannot write: Is a directory"),
        ("q.npy/out", "cannot write: Not a directory"),
        ("", "path is empty"),
    ],
)
def test_an_output_that_cannot_be_written(cli, inputs, output, cause):
    cli.refuse(cause, "run", "sparse-mla", *inputs, "-o", output)
    cli.refuse(cause, "bench", "--json", output)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_read_only_output(cli, inputs):
    Path(OUTPUT).chmod(0o444)
    cli.refuse("cannot write: Permission denied", *CPU, *inputs)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--scale nan", "--scale: is 'nan'"),
        ("--value-dim 600", "value_dim is 600"),
        ("--value-dim 1.5", "--value-dim: is '1.5'"),
        ("--q-offset 99999999999999999999", "--q-offset: is '9"),
        ("--kv-stride 0", "--kv-stride: is '0'"),
        ("--causal --kv-stride 2", "q_offset is not given"),
        ("--dtype int8", "expected bfloat16|float16|float32"),
        ("--threads 0", "--threads: is '0'"),
        ("--casual", "--casual"),
        ("--scale", "--scale"),
    ],
)
def test_bad_flags(cli, inputs, flags, cause):
    cli.refuse(cause, *CPU, *inputs, *flags.split())


def test_cuda_without_a_card_is_refused(cli, inputs):
    cli.refuse("--device cuda: ", *RUN, *inputs, "--device", "cuda", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "no command"),
        ("train", "unknown command 'train'"),
        ("run", "no operation"),
        ("run dense x -o y", "unknown operation 'dense', expected one of sparse-mla"),
        ("run sparse-mla x", "--output is required"),
        ("demo --device tpu", "expected auto|cpu|cuda"),
        ("bench prefill", "no case 'prefill', expected one of prefill-main"),
        ("bench --heads 257", "from 1 to 256"),
        ("bench --device cpu --keys 8 --queries 9", "--queries is 9, expected at most the 8 keys"),
        ("precompile --arch sm_10", "sm_10"),
    ],
)
def test_bad_commands(cli, arguments, cause):
    cli.refuse(cause, *arguments.split())
