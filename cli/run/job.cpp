#include "run/job.h"

#include <fmt/ranges.h>

#include <atomic>

#include "core/errors.h"
#include "core/tensor.h"
#include "sparsetile/runtime.h"

namespace sparsetile::cli {
namespace {

DType floating_dtype(const io::StoredTensor& stored) {
  if (!stored.type.is_floating()) {
    fail(stored.file->path(), "{} has type {}, expected bfloat16, float16, float32 or float64",
         stored.name, stored.type.name());
  }
  return *stored.type.nearest_dtype();
}

/// The type that the values share, or else float32, which holds any mix. FP8 pages, which may
/// come as integers of one byte, have no say.
DType common_dtype(const Inputs& inputs, const std::vector<std::string>& names) {
  DType common = floating_dtype(inputs.get(names.front()));
  for (const std::string& name : names) {
    if (!inputs.has(name)) continue;
    const io::StoredTensor& stored = inputs.get(name);
    if (stored.type.is_integer() && stored.type.bytes == 1) continue;
    if (inputs.has("block_table") && floating_dtype(stored) == DType::kFloat8E4M3) continue;
    if (floating_dtype(stored) != common) common = DType::kFloat32;
  }
  return common;
}

void run_on(const Backend& backend, const Operation& operation, const Inputs& inputs, DType dtype,
            DType saved_dtype, const std::string& output) {
  Job job(inputs, backend.device, dtype, saved_dtype);
  operation.call(job);
  const std::vector<io::TensorToWrite> results = job.finish();
  io::write_safetensors(output, results,
                        {{"operation", operation.name},
                         {"device", backend.description()},
                         {"dtype", std::string(to_string(dtype))},
                         {"sparsetile", std::string(version())}});

  print_backend(backend);
  for (const std::string& note : job.notes()) fmt::print("{}\n", note);
  std::vector<std::string> written;
  written.reserve(results.size());
  for (const io::TensorToWrite& result : results) {
    written.push_back(
        fmt::format("{} {} {}", result.name, to_string(result.dtype), to_string(result.shape)));
  }
  fmt::print("wrote {}: {}\n", output, fmt::join(written, ", "));
}

}  // namespace

Tensor Job::values(const std::string& name) {
  floating_dtype(inputs_.get(name));  // Refuses integers.
  return load(inputs_.get(name), dtype_);
}

Tensor Job::bytes(const std::string& name) {
  const io::StoredTensor& stored = inputs_.get(name);
  return load(stored, stored.type.is_floating() ? DType::kFloat8E4M3 : DType::kUInt8);
}

Tensor Job::floats(const std::string& name) {
  return load(inputs_.get(name), floating_dtype(inputs_.get(name)));
}

Tensor Job::integers(const std::string& name) {
  const io::StoredTensor& stored = inputs_.get(name);
  if (!stored.type.is_integer()) {
    fail(stored.file->path(), "{} has type {}, expected an integer type", name, stored.type.name());
  }
  return load(stored, *stored.type.nearest_dtype());
}

Tensor Job::bools(const std::string& name) {
  const io::StoredTensor& stored = inputs_.get(name);
  if (!stored.type.is_bool() && !stored.type.is_integer()) {
    fail(stored.file->path(), "{} has type {}, expected bool", name, stored.type.name());
  }
  return load(stored, DType::kBool);
}

Tensor Job::scratch(DType dtype, const Dims& shape) {
  return loaded_.emplace_back(dtype, shape, device_).tensor();
}

Tensor Job::load(const io::StoredTensor& stored, DType dtype) {
  if (stored.shape.size() > Dims::kMaxRank) {
    fail(stored.file->path(), "{} has {} dimensions, expected at most {}", stored.name,
         stored.shape.size(), Dims::kMaxRank);
  }
  const io::LoadedTensor source(stored);
  Array& array = loaded_.emplace_back(dtype, Dims(stored.shape), device_);
  loaded_names_.push_back(stored.name);
  std::atomic<std::int64_t> overflows = 0;
  array.fill([&](std::int64_t first, std::int64_t count, void* target) {
    overflows += source.convert(dtype, first, count, target);
  });
  if (stored.type.name() != to_string(dtype) && !stored.type.is_bool()) {
    note(fmt::format(
        "converted {} from {} to {}{}", stored.name, stored.type.name(), to_string(dtype),
        overflows == 0 ? "" : fmt::format("; {} of its values became infinite", overflows.load())));
  }
  return array.tensor();
}

Tensor Job::result(const std::string& name, DType dtype, const Dims& shape) {
  return results_.emplace_back(name, Array(dtype, shape, device_)).second.tensor();
}

Context Job::context(std::size_t workspace_bytes) {
  workspace_ = Workspace(device_, workspace_bytes);
  return workspace_.context(nullptr);
}

std::vector<io::TensorToWrite> Job::finish() {
  if (device_.type == DeviceType::kCuda) gpu::synchronize(device_.index);
  if (const std::string unused = inputs_.names_except(loaded_names_); !unused.empty()) {
    note("not used: " + unused);
  }
  std::vector<io::TensorToWrite> tensors;
  for (const auto& [name, array] : results_) {
    const Tensor& tensor = array.tensor();
    const std::int64_t count = element_count(tensor.shape);
    if (tensor.dtype == dtype_ && saved_dtype_ != dtype_) {
      const std::vector<float> widened = array.read_floats(0, count);
      const std::span bytes = std::as_bytes(std::span(widened));
      tensors.push_back({name, DType::kFloat32, tensor.shape, {bytes.begin(), bytes.end()}});
    } else {
      tensors.push_back({name, tensor.dtype, tensor.shape, array.read(0, count)});
    }
  }
  return tensors;
}

void run_operation(const Operation& operation, const RunOptions& options, DeviceChoice device) {
  const Inputs inputs(options.inputs, operation.inputs);
  const DType stored_dtype = common_dtype(inputs, operation.value_inputs);
  const DType dtype = options.dtype.value_or(stored_dtype);
  io::check_writable(options.output);

  Backend backend = choose_backend(device);
  if (device == DeviceChoice::kCuda) {
    // The GPU has no float32 kernels. The file's type stays the same on every device.
    const bool narrow = !options.dtype && dtype == DType::kFloat32;
    run_on(backend, operation, inputs, narrow ? DType::kBFloat16 : dtype, dtype, options.output);
    return;
  }
  if (backend.is_gpu() && dtype == DType::kFloat32) {
    backend = cpu_backend("it has no float32 kernels; --dtype bfloat16 or float16 would use it");
  }
  if (backend.is_gpu()) {
    try {
      run_on(backend, operation, inputs, dtype, dtype, options.output);
      return;
    } catch (const Unsupported& error) {
      backend = cpu_backend(error.what());
    }
  }
  run_on(backend, operation, inputs, dtype, dtype, options.output);
}

}  // namespace sparsetile::cli
