"""The operations as torch.library operators, for torch.compile, torch.export and fake tensors.

An operator writes into results that the traced code has allocated, so one serves calls with and
without `out=`, and its fake implementation has nothing to do. The arguments are checked when the
graph runs.
"""

from typing import Any

import torch

from sparsetile._arrays import torch_kind
from sparsetile._arrays.kind import Kind
from sparsetile._attention import ATTENTION
from sparsetile._block_mask import BLOCK_MASK, FROM_BLOCKS, TO_BLOCKS
from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._indexer import INDEX_SCORES, SELECT_TOKENS, TOP_K
from sparsetile._kv_cache import ATTEND
from sparsetile._merge import MERGE_STATES
from sparsetile._mla import DENSE_MLA, SPARSE_MLA
from sparsetile._operation import Array, Arrays, Operation, Scalars
from sparsetile._pages import READ_PAGES, WRITE_PAGES
from sparsetile._rope import APPLY_ROPE
from sparsetile.moe._rank import COMBINE, DISPATCH, ROUTE
from sparsetile.moe._reduce import REDUCE_ROWS

_library = torch.library.Library("sparsetile", "DEF")


def _define(operation: Operation, results_and_scalars: str) -> None:
    result_count = len(operation.result_names)

    def run(inputs: list[Any], *rest: Any) -> None:
        if operation.fixed_scalars is not None:
            rest = (*rest[:-1], *rest[-1])
        torch_kind.KIND.run(operation, tuple(inputs), rest[:result_count], rest[result_count:])

    _library.define(f"{operation.name}(Tensor?[] inputs, {results_and_scalars}) -> ()")
    _library.impl(operation.name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsetile::{operation.name}", lambda *_: None, lib=_library)


_PAGES = "str? format, SymInt page_size"
_MLA = "float? scale, SymInt value_dim, bool causal, bool batch_invariant, bool flash_mla"

_define(
    SPARSE_MLA,
    f"Tensor(a!) out, Tensor(b!) lse, Tensor(c!)? max_logits, {_MLA}, SymInt? q_offset, "
    f"SymInt kv_stride, {_PAGES}, SymInt? extra_kv_stride, str? extra_format, "
    "SymInt extra_page_size",
)
_define(DENSE_MLA, f"Tensor(a!) out, Tensor(b!) lse, {_MLA}, {_PAGES}")
_define(WRITE_PAGES, f"Tensor(a!) pages, {_PAGES}")
_define(READ_PAGES, f"Tensor(a!) out, {_PAGES}")
_define(INDEX_SCORES, f"Tensor(a!) out, {_PAGES}, bool fill_outside")
_define(SELECT_TOKENS, f"Tensor(a!) out, {_PAGES}, SymInt top_k")
_define(TOP_K, "Tensor(a!) out, SymInt k")
_define(REDUCE_ROWS, "Tensor(a!) out, SymInt? max_sms")
_RANK = "Tensor(z!)? order, SymInt rank, SymInt ticket"
_define(
    DISPATCH,
    "Tensor(a!) rows, Tensor(b!) starts, Tensor(c!) ends, Tensor(d!) routes, Tensor(e!)? scales, "
    f"Tensor(f!)? tags, {_RANK}",
)
_define(ROUTE, f"Tensor(a!) routes, {_RANK}")
_define(COMBINE, f"Tensor(a!) out, {_RANK}")
_define(MERGE_STATES, "Tensor(a!) out, Tensor(b!) lse")
_ATTENTION = (
    "Tensor(a!) out, Tensor(b!) lse, float? scale, float? softcap, bool causal, SymInt? window, "
    "SymInt? q_offset, bool batch_invariant, str? score, SymInt? mask_offset, str? mask, "
    "Scalar[] numbers"
)
_define(ATTENTION, _ATTENTION)
_define(ATTEND, _ATTENTION)
_define(APPLY_ROPE, "Tensor(a!) out, SymInt rope, SymInt? length")
_define(BLOCK_MASK, "Tensor(a!) lists, SymInt? q_offset, str mask, Scalar[] numbers")
_define(FROM_BLOCKS, "Tensor(a!) lists, str? mask, Scalar[] numbers")
_define(TO_BLOCKS, "Tensor(a!) blocks, Scalar[] numbers")


class TracedKind(torch_kind.TorchKind):
    call = Kind.call

    def run(self, operation: Operation, inputs: Arrays, results: Arrays, scalars: Scalars) -> None:
        first: Array = inputs[0]
        if (fixed := operation.fixed_scalars) is not None:
            numbers: Any = list(scalars[fixed:])
            scalars = (*scalars[:fixed], numbers)
        for name, array in zip(operation.array_names(inputs), inputs + results, strict=True):
            if array is None:
                continue
            if not isinstance(array, torch.Tensor):
                raise wrong_type(operation.name, name, array, "a tensor while PyTorch traces")
            if array.requires_grad and torch.is_grad_enabled():
                raise InvalidArgument(f"{operation.name}: {name} {torch_kind.NO_GRADIENTS}")
            # With one meta tensor among real ones, the operator would silently do nothing.
            if array.is_meta != first.is_meta:
                raise InvalidArgument(
                    f"{operation.name}: {name} is on {array.device}, expected {first.device}"
                )
        if results:  # A call that only checks leaves that to the graph's other operators.
            getattr(torch.ops.sparsetile, operation.name).default(list(inputs), *results, *scalars)


KIND = TracedKind()
