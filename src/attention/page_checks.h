#pragma once

// The checks of the paged form. The problem has its tensors and its batch already.

#include <optional>
#include <span>

#include "attention/problem.h"
#include "core/checks.h"

namespace sparsetile::attn {

/// Also sets how many keys a sequence can have.
void add_pages(const Checks& check, const Argument& block_table, Problem& problem);

/// `k_scale` or `v_scale` as `[Hkv]`, if it is given.
std::optional<Tensor> checked_scale(const Checks& check, const Argument& scale,
                                    const Problem& problem);

void add_rotation(const Checks& check, const KeyRotation& rotation, Problem& problem);

/// For SPARSETILE_CHECK: reads the table back, and throws for an entry within a length that is
/// neither a page nor -1.
void check_page_numbers(const Checks& check, const Problem& problem,
                        std::span<const mask::Sequence> sequences, void* stream);

}  // namespace sparsetile::attn
