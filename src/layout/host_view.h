#pragma once

#include <cstddef>
#include <vector>

#include "sparsetile/tensor.h"

namespace sparsetile::layout {

/// A tensor that the host can read: itself on the CPU, else a copy made after the stream's work.
class HostView {
 public:
  HostView(const Tensor& tensor, void* stream);
  HostView(const HostView&) = delete;
  HostView& operator=(const HostView&) = delete;

  const Tensor& operator*() const { return view_; }
  const Tensor* operator->() const { return &view_; }

 private:
  std::vector<std::byte> copy_;
  Tensor view_;
};

}  // namespace sparsetile::layout
