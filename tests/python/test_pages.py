"""Pages: the byte layouts, every kind of array, and errors that change no page."""

import ml_dtypes
import numpy as np
import pytest
import torch

import sparsetile as st
from paging import E4M3, FP8_FORMATS, encode, make_pages, random
from support import BareArray, assert_same_bits, from_numpy, run_python, to_jax, to_numpy

fp8_formats = pytest.mark.parametrize("format", FP8_FORMATS)
byte_types = pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, E4M3], ids=str)


@fp8_formats
@pytest.mark.parametrize("page_size", [1, 16])
def test_write_gives_the_layout_and_keeps_the_padding(device, format, page_size):
    rows = random("cpu", 3, page_size, FP8_FORMATS[format][0])
    expected, values = encode(rows, format)
    size = st.Pages.page_bytes(format, page_size)
    data = torch.zeros(3, size + 64, dtype=torch.uint8, device=device)
    data[:, size:] = 7
    pages = st.Pages(data, format, page_size)
    slots = torch.arange(3 * page_size, device=device).view(3, page_size)
    pages.write(slots, rows.to(device))
    pages.write(torch.tensor([-1, 3 * page_size], device=device), rows[:2, 0].to(device))
    assert_same_bits([data[:, :size], pages.read(slots)], [expected.flatten(1), values])
    assert (data[:, size:] == 7).all()


@pytest.mark.parametrize("format", ["plain", *FP8_FORMATS])
def test_read_gives_zeros_for_absent_slots(device, format):
    pages, values = make_pages(device, format)
    slots = torch.tensor([95, -1, 3, 96], device=device)
    out = torch.ones_like(values[:4])
    assert pages.read(slots, out=out) is out
    expected = torch.stack([values[95], 0 * values[0], values[3], 0 * values[0]])
    assert_same_bits([out, pages.read(slots)], [expected, expected])
    assert pages.read(slots[:0]).shape == (0, values.shape[1])


def test_one_layer_of_a_larger_buffer_is_written_in_place(device):
    buffer = torch.zeros(4, 2, 8, 64, dtype=torch.float16, device=device)
    rows = random(device, 2, 64, dtype=torch.float16)
    st.Pages(buffer[:, 1]).write(torch.tensor([9, 31], device=device), rows)
    assert_same_bits([buffer[1, 1, 1], buffer[3, 1, 7]], rows)
    assert buffer.count_nonzero() == rows.count_nonzero()


def round_trip(device, dtype, convert):
    """Writes and reads through another kind of array. Gives the read and the values it is due."""
    rows = random("cpu", 2, 4, 576)
    expected, values = encode(rows, "fp8_v32")
    data = convert(torch.zeros_like(expected, device=device).view(dtype))
    pages, slots = st.Pages(data, "fp8_v32"), convert(torch.arange(8, device=device).view(2, 4))
    pages.write(slots, convert(rows.float().to(device)))
    return pages.read(slots), values


@byte_types
@pytest.mark.parametrize("convert", [torch.clone, BareArray])
def test_torch_and_dlpack_bytes(device, dtype, convert):
    read, values = round_trip(device, dtype, convert)
    assert_same_bits([read], [values])


@byte_types
def test_numpy_bytes(dtype):
    read, values = round_trip("cpu", dtype, to_numpy)
    assert read.dtype == ml_dtypes.bfloat16
    assert_same_bits([from_numpy(read)], [values])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
def test_cupy_bytes(dtype):
    cupy = pytest.importorskip("cupy")
    read, values = round_trip("cuda", dtype, cupy.from_dlpack)
    assert_same_bits([from_numpy(read.get())], [values])


@byte_types
def test_jax_pages_are_read_but_never_written(device, dtype):
    made, values = make_pages(device, "fp8_v4")
    pages, slots = st.Pages(to_jax(made.data.view(dtype)), "fp8_v4"), torch.arange(9, device=device)
    assert_same_bits([from_numpy(np.asarray(pages.read(to_jax(slots))))], [values[:9]])
    with pytest.raises(st.InvalidArgument, match=r"^write_pages: pages is read-only"):
        pages.write(slots, values[9:18])


def test_a_cache_that_would_need_a_copy_is_not_written():
    swapped = np.ones((2, 4, 8), np.dtype(np.float32).newbyteorder())
    pages, slots = st.Pages(swapped), np.arange(3)
    with pytest.raises(st.InvalidArgument, match="pages cannot be written in place"):
        pages.write(slots, np.zeros((3, 8), np.float32))
    assert (pages.read(slots) == 1).all()


def test_numpy_reads_fp8_only_with_ml_dtypes():
    run_python("""
        sys.modules.update(dict.fromkeys(["torch", "jax", "ml_dtypes"]))
        import numpy as np, pytest, sparsetile as st

        pages = st.Pages(np.zeros((1, 1, 132), np.uint8), "fp8_index")
        pages.write(np.array([0]), np.full((1, 128), 448, np.float32))
        assert pages.data.tobytes() == bytes([0x7E] * 128) + np.float32(1).tobytes()
        with pytest.raises(st.Unsupported, match="ml_dtypes"):
            pages.read(np.array([0]))
    """)


def test_autograd_notices_a_write():
    data = torch.ones(1, 4, 8)
    loss = (torch.ones_like(data, requires_grad=True) * data).sum()
    st.Pages(data).write(torch.tensor([1]), torch.zeros(1, 8))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


BYTES = torch.zeros(3, 2 * 656, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((BYTES, "fp8", 2), "format is 'fp8', expected 'plain', 'fp8_v32'"),
        ((BYTES, 2), "format is of type int"),
        ((BYTES, "fp8_v32", 3), "data .* expected at least 1968 bytes"),
        ((BYTES, "fp8_v32"), "data has no page size"),
        ((BYTES, "fp8_v32", 2.0), "page_size is of type float"),
        ((BYTES.view(3, 2, 1, 656), "fp8_v32", 4), "data has page size 4, expected 2"),
        ((BYTES.view(3, 2, 656), "fp8_v4"), "data .* expected 584 bytes a token"),
        ((BYTES.view(3, 2, 656),), "data is uint8"),
        ((BYTES.float(), "fp8_v32", 2), "data is float32"),
        ((BYTES[:, ::2], "fp8_v32", 1), "data has strides"),
        ((BYTES.float(),), "data has shape"),
        ((bytearray(656), "fp8_v32", 1), "data is of type bytearray"),
    ],
)
def test_invalid_pages(arguments, message):
    with pytest.raises(st.InvalidArgument, match=f"^Pages: {message}"):
        st.Pages(*arguments)


@pytest.mark.parametrize("arguments", [("plain", 4), ("fp4", 4), ("fp8_v4", 0), ("fp8_v4", None)])
def test_invalid_page_bytes(arguments):
    with pytest.raises(st.InvalidArgument, match=r"^page_bytes: "):
        st.Pages.page_bytes(*arguments)


@pytest.mark.parametrize(
    ("slots", "rows", "message"),
    [
        (torch.arange(2), torch.ones(2, 512), "rows has shape"),
        (torch.arange(3), torch.ones(2, 576), "rows has shape"),
        (torch.zeros(2), torch.ones(2, 576), "slots is float32"),
        ([0, 1], torch.ones(2, 576), "slots is of type list"),
        (torch.arange(2), None, "rows is of type NoneType"),
        (torch.arange(2), torch.ones(2, 576, requires_grad=True), "rows requires a gradient"),
    ],
)
def test_an_invalid_write_changes_no_page(slots, rows, message):
    with pytest.raises(st.InvalidArgument, match=f"^write_pages: {message}"):
        st.Pages(BYTES, "fp8_v32", 2).write(slots, rows)
    assert not BYTES.any()
