"""`run sparse-mla` on files as NumPy and the safetensors package write them."""

from pathlib import Path

import numpy as np
import pytest
from cli_arrays import OUTPUT, RUN, check_output, load_output, make_inputs, save_npy
from ml_dtypes import bfloat16

CPU = (*RUN, "--device", "cpu")


@pytest.fixture
def safetensors():
    return pytest.importorskip("safetensors.numpy")


def test_bfloat16_saved_by_numpy(cli, device):
    tensors = make_inputs(bfloat16)
    text = cli.succeed(*RUN, *save_npy(tensors), "--device", device)
    assert f"device: {device}" in text
    assert "converted" not in text
    assert check_output(tensors, bfloat16)["out"].dtype == bfloat16


def test_float16_keeps_its_type(cli):
    tensors = make_inputs(np.float16)
    assert "converted" not in cli.succeed(*CPU, *save_npy(tensors))
    assert check_output(tensors, np.float16)["out"].dtype == np.float16


def test_every_option_at_once(cli, device):
    tensors = make_inputs(bfloat16, batch=(2,))
    tensors["indices"] = tensors["indices"].astype(np.int64)
    tensors["lengths"] = np.array([[12, 0, 3, 7, 12], [1, 12, 12, 5, 9]])
    tensors["sink"] = np.linspace(-2, 2, 16)
    tensors["q_offset"] = np.array([30, 70], np.uint8)
    flags = ["--causal", "--kv-stride", 2, "--scale", 0.03, "--batch-invariant"]
    cli.succeed(*RUN, *save_npy(tensors), *flags, "--device", device)
    check_output(tensors, bfloat16, scale=0.03, q_offset=[30, 70], kv_stride=2)


@pytest.mark.parametrize(
    ("extra", "flags", "q_offset"),
    [
        ({}, [], 35),
        ({}, ["--q-offset", "010"], 10),
        ({}, ["--q-offset", "-2"], -2),
        ({"q_offset": np.int64(9)}, [], 9),
    ],
)
def test_causal_offsets(cli, extra, flags, q_offset):
    tensors = make_inputs(picks=60) | extra
    cli.succeed(*CPU, *save_npy(tensors), "--causal", "--value-dim", 100, *flags)
    check_output(tensors, np.float32, value_dim=100, q_offset=q_offset)


def test_an_offset_without_causal_is_pointed_out(cli):
    tensors = make_inputs()
    assert "no effect without --causal" in cli.succeed(*CPU, *save_npy(tensors), "--q-offset", 0)
    check_output(tensors, np.float32)


def test_flash_mla_convention_and_max_logits(cli):
    tensors = make_inputs(picks=1)
    tensors["indices"][:, 0, 0] = [-1, 1, 2, 3, 4]
    cli.succeed(*CPU, *save_npy(tensors), "--lse-convention", "flash-mla", "--max-logits")
    result = load_output()
    logits = np.einsum("thd,td->th", tensors["q"][1:], tensors["kv"][1:5, 0], dtype=float) / 24
    np.testing.assert_allclose(result["max_logits"][1:], logits, atol=1e-5)
    assert (result["lse"][0] == np.inf).all()


@pytest.mark.parametrize(
    ("q_type", "kv_type", "conversion"),
    [
        (np.float64, np.float64, "converted q from float64 to float32"),
        (bfloat16, np.float32, "converted q from bfloat16 to float32"),
        (bfloat16, np.float16, "converted kv from float16 to float32"),
    ],
)
def test_wide_and_mixed_types_run_in_float32(cli, q_type, kv_type, conversion):
    tensors = make_inputs(q_type) | {"kv": make_inputs(kv_type)["kv"]}
    assert conversion in cli.succeed(*RUN, *save_npy(tensors))
    assert check_output(tensors, np.float32)["out"].dtype == np.float32


def test_dtype_flag_narrows_and_reports_overflow(cli):
    tensors = make_inputs(np.float64)
    tensors["indices"][tensors["indices"] == 7] = -1
    tensors["kv"][7, 0, :3] = 1e6
    text = cli.succeed(*CPU, *save_npy(tensors), "--dtype", "float16")
    assert "converted kv from float64 to float16; 3 of its values became infinite" in text
    tensors["kv"][7] = 0
    assert check_output(tensors, np.float16)["out"].dtype == np.float16


@pytest.mark.parametrize("dtype", ["i1", ">i2", ">i4", "i8", "u1", "u2", "u4", ">u8"])
def test_integer_widths(cli, dtype):
    tensors = make_inputs()
    tensors["indices"] = tensors["indices"].astype(dtype)
    cli.succeed(*CPU, *save_npy(tensors))
    check_output(tensors, np.float32)


def test_a_large_index_does_not_wrap_into_range(cli):
    tensors = make_inputs()
    tensors["indices"] = tensors["indices"] + np.array([2**32, 0] * 6)
    cli.succeed(*CPU, *save_npy(tensors))
    check_output(tensors, np.float32)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions_in_fortran_order_and_big_endian(cli, version):
    tensors = make_inputs(keys=200)
    for name, array in tensors.items():
        with open(f"{name}.npy", "wb") as file:
            stored = np.asfortranarray(array.astype(array.dtype.newbyteorder(">")))
            np.lib.format.write_array(file, stored, version)
    cli.succeed(*CPU, "q.npy", "kv.npy", "indices.npy")
    check_output(tensors, np.float32)


def test_safetensors_with_metadata_and_unused_tensors(cli, safetensors):
    tensors = make_inputs()
    unused = {"mask": np.ones(3, bool), "empty": np.zeros((0, 2)), "deep": np.zeros((1,) * 9)}
    safetensors.save_file(tensors | unused, "in.safetensors", {"format": "np", "é": "\n"})
    assert "not used: deep, empty, mask" in cli.succeed(*CPU, "in.safetensors")
    ours = check_output(tensors, np.float32)
    theirs = safetensors.load_file(OUTPUT)
    assert theirs.keys() == {"out", "lse"}
    for name, array in theirs.items():
        np.testing.assert_array_equal(array, ours[name])


def test_several_files_with_awkward_paths(cli, safetensors):
    tensors = make_inputs(bfloat16)
    Path("lr=0.1").mkdir()
    safetensors.save_file({"q": tensors["q"], "step": np.array(1)}, "q=my queries.safetensors")
    safetensors.save_file({"kv": tensors["kv"], "step": np.array(2)}, "lr=0.1/kv")
    np.save("k=12 picks.npy", tensors["indices"])
    cli.succeed(*CPU, "q=my queries.safetensors", "lr=0.1/kv", "indices=k=12 picks.npy")
    check_output(tensors, bfloat16)


def test_the_output_may_replace_an_input(cli, safetensors):
    tensors = make_inputs()
    safetensors.save_file(tensors, OUTPUT)
    cli.succeed(*CPU, OUTPUT)
    check_output(tensors, np.float32)


def test_no_queries(cli, device):
    cli.succeed(*RUN, *save_npy(make_inputs(bfloat16, queries=0)), "--device", device)
    assert load_output()["out"].shape == (0, 16, 512)


@pytest.mark.gpu
@pytest.mark.usefixtures("card")
def test_float32_goes_to_the_gpu_only_when_asked(cli):
    tensors = make_inputs()
    arguments = save_npy(tensors)
    text = cli.succeed(*RUN, *arguments)
    assert "device: cpu" in text
    assert "GPU not used: it has no float32 kernels" in text
    check_output(tensors, np.float32)

    text = cli.succeed(*RUN, *arguments, "--device", "cuda")
    assert "device: cuda" in text
    assert "converted q from float32 to bfloat16" in text
    assert check_output(tensors, bfloat16)["out"].dtype == np.float32

    assert "device: cuda" in cli.succeed(*RUN, *arguments, "--dtype", "bfloat16")
    assert check_output(tensors, bfloat16)["out"].dtype == bfloat16


@pytest.mark.gpu
@pytest.mark.usefixtures("card")
def test_a_shape_that_the_gpu_refuses(cli):
    tensors = make_inputs(bfloat16)
    arguments = (*RUN, *save_npy(tensors), "--value-dim", 500)
    cli.refuse("500", *arguments, "--device", "cuda")
    text = cli.succeed(*arguments)
    assert "device: cpu" in text
    assert "GPU not used: sparse_mla" in text
    check_output(tensors, bfloat16, value_dim=500)
