"""The operations as torch.library operators, for torch.compile, torch.export and fake tensors.

An operator writes into results that the traced code has allocated, so one serves calls with and
without `out=`, and its fake implementation has nothing to do. The arguments are checked when the
graph runs.
"""

from typing import Any

import torch

from sparsetile._arrays import torch_kind
from sparsetile._errors import InvalidArgument, wrong_type
from sparsetile._merge import MERGE_STATES
from sparsetile._mla import SPARSE_MLA
from sparsetile._operation import Array, Arrays, Operation, Scalars

_library = torch.library.Library("sparsetile", "DEF")


def _define(operation: Operation, results_and_scalars: str) -> None:
    result_count = len(operation.result_names)

    def run(inputs: list[Any], *rest: Any) -> None:
        torch_kind.KIND.run(operation, tuple(inputs), rest[:result_count], rest[result_count:])

    _library.define(f"{operation.name}(Tensor?[] inputs, {results_and_scalars}) -> ()")
    _library.impl(operation.name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsetile::{operation.name}", lambda *_: None, lib=_library)


_define(
    SPARSE_MLA,
    "Tensor(a!) out, Tensor(b!) lse, Tensor(c!)? max_logits, float? scale, SymInt value_dim, "
    "bool causal, SymInt? q_offset, SymInt kv_stride, bool batch_invariant, bool flash_mla",
)
_define(MERGE_STATES, "Tensor(a!) out, Tensor(b!) lse")


class TracedKind(torch_kind.TorchKind):
    def run(self, operation: Operation, inputs: Arrays, results: Arrays, scalars: Scalars) -> None:
        first: Array = inputs[0]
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
        getattr(torch.ops.sparsetile, operation.name).default(list(inputs), *results, *scalars)


KIND = TracedKind()
