#pragma once

#include "pages/layout.h"

namespace sparsetile::pages {

/// A checked call of write_pages or read_pages, with at least one number to move.
struct Transfer {
  Layout layout;
  Tensor slots;  // [...]
  Tensor rows;   // [..., D]
  bool write = false;
};

void run_on_cpu(const Transfer& transfer);
void run_on_gpu(const Transfer& transfer, void* stream);

}  // namespace sparsetile::pages
