#include "attention/problem.h"
#include "core/errors.h"

namespace sparsetile::attn {

void run_on_cpu(const Problem&) { fail<Unsupported>("attention", "there is no CPU back end"); }

}  // namespace sparsetile::attn
