#pragma once

#include <functional>
#include <string>
#include <vector>

#include "array.h"
#include "commands.h"
#include "io/safetensors.h"
#include "run/inputs.h"

namespace sparsetile::cli {

/// One attempt at an operation on one device. It loads and owns the tensors, and notes what it did.
class Job {
 public:
  /// The operation computes in `dtype`, and its results of that type are saved as `saved_dtype`.
  Job(const Inputs& inputs, Device device, DType dtype, DType saved_dtype)
      : inputs_(inputs), device_(device), dtype_(dtype), saved_dtype_(saved_dtype) {}

  bool has(const std::string& name) const { return inputs_.has(name); }

  /// An input in the type that the operation computes in.
  Tensor values(const std::string& name);
  /// Inputs in the type nearest to their own.
  Tensor floats(const std::string& name);
  Tensor integers(const std::string& name);
  /// Bools, or integers taken as true unless 0.
  Tensor bools(const std::string& name);
  /// Memory that lasts as long as the job.
  Tensor scratch(DType dtype, const Dims& shape);
  /// Whether an input has one byte an element, and those bytes as they are.
  bool is_bytes(const std::string& name) const { return inputs_.get(name).type.bytes == 1; }
  Tensor bytes(const std::string& name);

  Tensor result(const std::string& name, DType dtype, const Dims& shape);
  Context context(std::size_t workspace_bytes);
  void note(std::string text) { notes_.push_back(std::move(text)); }

  /// Waits for the operation, and gives its results.
  std::vector<io::TensorToWrite> finish();
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  Tensor load(const io::StoredTensor& stored, DType dtype);

  const Inputs& inputs_;
  Device device_;
  DType dtype_;
  DType saved_dtype_;
  std::vector<Array> loaded_;
  std::vector<std::string> loaded_names_;
  std::vector<std::pair<std::string, Array>> results_;
  Workspace workspace_;
  std::vector<std::string> notes_;
};

/// What `run` knows of an operation.
struct Operation {
  std::string name;
  /// Every tensor argument.
  std::vector<std::string> inputs;
  /// Those that must share a floating type. They decide the type that it computes in.
  std::vector<std::string> value_inputs;
  std::function<void(Job&)> call;
};

/// Chooses the device and type, runs the operation, writes its results, and says what it did.
void run_operation(const Operation& operation, const RunOptions& options, DeviceChoice device);

}  // namespace sparsetile::cli
