#pragma once

#include "cpu/kernels.h"
#include "mla/problem.h"

namespace sparsetile::mla {

/// `run_on_cpu` with the kernels of one instruction set.
void run_on_cpu(const Problem& problem, const cpu::Kernels& kernels);

}  // namespace sparsetile::mla
