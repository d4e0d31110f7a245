#include "core/checks.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/overlap.h"
#include "core/tensor.h"

namespace sparsetile {
namespace {

constexpr std::uintptr_t kWorkspaceAlignment = 16;

bool is_aligned(const void* pointer, std::uintptr_t power_of_two) {
  return (reinterpret_cast<std::uintptr_t>(pointer) & (power_of_two - 1)) == 0;
}

}  // namespace

std::string to_string(const Argument& argument) {
  if (argument.list.empty()) return std::string(argument.name);
  return fmt::format("{}[{}].{}", argument.list, argument.position, argument.name);
}

void Checks::view(const Argument& argument, const Argument& first) const {
  const Tensor& tensor = *argument.tensor;
  if (size_of(tensor.dtype) == 0) {
    fail("{} has type code {}, expected a DType", to_string(argument),
         static_cast<int>(tensor.dtype));
  }
  const bool on_cpu = tensor.device.type == DeviceType::kCpu;
  if (!on_cpu && tensor.device.type != DeviceType::kCuda) {
    fail("{} has device code {}, expected a DeviceType", to_string(argument),
         static_cast<int>(tensor.device.type));
  }
  if (on_cpu ? first->device.type != DeviceType::kCpu : tensor.device != first->device) {
    fail("{} is on {}, expected {} as {} is", to_string(argument), to_string(tensor.device),
         to_string(first->device), to_string(first));
  }
  if (tensor.strides.rank() != tensor.rank()) {
    fail("{} has strides {}, expected one for each dimension of {}", to_string(argument),
         to_string(tensor.strides), to_string(tensor.shape));
  }
  if (std::ranges::any_of(tensor.shape, [](std::int64_t extent) { return extent < 0; })) {
    fail("{} has shape {}, expected no negative extent", to_string(argument),
         to_string(tensor.shape));
  }
  if (!checked_byte_range(tensor)) {
    fail("{} has shape {} and strides {}, expected a size that 64 bits can count",
         to_string(argument), to_string(tensor.shape), to_string(tensor.strides));
  }
}

void Checks::floating(const Argument& argument) const {
  if (!is_floating(argument->dtype)) {
    fail("{} is {}, expected bfloat16, float16 or float32", to_string(argument),
         to_string(argument->dtype));
  }
}

void Checks::integer(const Argument& argument) const {
  if (!is_integer(argument->dtype)) {
    fail("{} is {}, expected int32 or int64", to_string(argument), to_string(argument->dtype));
  }
}

void Checks::dtype(const Argument& argument, DType expected) const {
  if (argument->dtype != expected) {
    fail("{} is {}, expected {}", to_string(argument), to_string(argument->dtype),
         to_string(expected));
  }
}

void Checks::shape(const Argument& argument, const Dims& expected) const {
  if (!std::ranges::equal(argument->shape, expected)) {
    fail("{} has shape {}, expected {}", to_string(argument), to_string(argument->shape),
         to_string(expected));
  }
}

void Checks::data(const Argument& argument) const {
  const Tensor& tensor = *argument.tensor;
  if (element_count(tensor.shape) == 0) return;
  if (tensor.data == nullptr) {
    fail("{} has null data, expected memory for shape {}", to_string(argument),
         to_string(tensor.shape));
  }
  if (!is_aligned(tensor.data, size_of(tensor.dtype))) {
    fail("{} starts at {}, expected {} data aligned to {} bytes", to_string(argument), tensor.data,
         to_string(tensor.dtype), size_of(tensor.dtype));
  }
}

void Checks::writable(const Argument& result) const {
  data(result);
  if (surely_overlaps_itself(*result.tensor)) {
    fail("{} overlaps itself with shape {} and strides {}, expected a place for each element",
         to_string(result), to_string(result->shape), to_string(result->strides));
  }
}

void Checks::apart(const Argument& result, const Argument& other) const {
  if (surely_overlap(*result.tensor, *other.tensor)) {
    fail("{} overlaps {}, expected memory of its own", to_string(result), to_string(other));
  }
}

void Checks::memory(std::span<const Argument> inputs, std::span<const Argument> results) const {
  for (const Argument& input : inputs) {
    if (input.tensor != nullptr) data(input);
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].tensor == nullptr) continue;
    writable(results[i]);
    for (const std::span<const Argument> others : {inputs, results.first(i)}) {
      for (const Argument& other : others) {
        if (other.tensor != nullptr) apart(results[i], other);
      }
    }
  }
}

void Checks::workspace(const Context& context, std::size_t needed_bytes) const {
  if (needed_bytes == 0) return;
  const std::size_t bytes = context.workspace == nullptr ? 0 : context.workspace_bytes;
  if (bytes < needed_bytes) {
    fail("the workspace has {} bytes, expected at least {}", bytes, needed_bytes);
  }
  if (!is_aligned(context.workspace, kWorkspaceAlignment)) {
    fail("the workspace starts at {}, expected memory aligned to {} bytes", context.workspace,
         kWorkspaceAlignment);
  }
}

bool checks_values() {
  const char* value = std::getenv("SPARSETILE_CHECK");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view text = value == nullptr ? "" : value;
  return !text.empty() && text != "0";
}

}  // namespace sparsetile
