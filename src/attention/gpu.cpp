#include "attention/problem.h"
#include "core/errors.h"

namespace sparsetile::attn {

void run_on_gpu(const Problem&, const Context&) {
  fail<Unsupported>("attention", "there is no GPU back end");
}

std::size_t gpu_workspace_bytes(const Problem&) { return 0; }

}  // namespace sparsetile::attn
