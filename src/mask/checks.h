#pragma once

// Checks that `attention` and the functions of mask.h share.

#include <string_view>

#include "core/checks.h"
#include "mask/build.h"

namespace sparsetile::mask {

/// Also refuses lists that would be too long.
void check_shape(const Checks& check, const MaskShape& shape);

/// The shape and the description of its lists. Does not look at their memory.
void check_lists(const Checks& check, const MaskShape& shape, const Tensor& lists);
void check_list_memory(const Checks& check, const Tensor& lists);

/// The tables' descriptions, and that they lie on the device of `first`. `name` is "mask" or
/// "score".
void check_tables(const Checks& check, std::string_view name, const Function& function,
                  const Argument& first);

/// The tables can be read, and lie apart from the results.
void check_table_memory(const Checks& check, std::string_view name, const Function& function,
                        std::span<const Argument> results);

/// Checks the offset and sets it in a batch that has its count.
void add_offset(const Checks& check, const QueryOffset& q_offset, const Argument& first,
                Batch& batch);

/// Reads the batch's arrays back, and throws for the first value that would be clamped. Gives the
/// sequences.
std::vector<Sequence> check_values(const Checks& check, const Batch& batch, void* stream);

}  // namespace sparsetile::mask
