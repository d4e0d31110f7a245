#pragma once

#include <variant>

#include "arguments.h"
#include "sparsetile/pages.h"

namespace sparsetile::python {

/// `data` with the next two scalars: the format's name and the page size.
Pages next_pages(Arguments& arguments, const Tensor& data);

/// As next_pages, where a format of None says that `data` is not paged.
std::variant<Tensor, Pages> next_keys(Arguments& arguments, const Tensor& data);

}  // namespace sparsetile::python
