#include "pages.h"

#include "pages/layout.h"
#include "queue.h"

namespace sparsetile::python {
namespace {

PageFormat next_format(Arguments& arguments) {
  const std::string_view name = arguments.text("format");
  for (const PageFormat format :
       {PageFormat::kPlain, PageFormat::kFp8V32, PageFormat::kFp8V4, PageFormat::kFp8Index}) {
    if (name == pages::name_of(format)) return format;
  }
  arguments.check().fail("format is '{}', expected the name of a page format", name);
}

TVMFFIAny call_page_bytes(Arguments& arguments) {
  const PageFormat format = next_format(arguments);
  return from_integer(page_bytes(format, arguments.integer("page_size")));
}

/// Checks a view that Python is making.
TVMFFIAny call_check_pages(Arguments& arguments) {
  const Queue unused(arguments);
  const Tensor data = arguments.tensor({"data"});
  pages::describe(arguments.check(), "data", next_pages(arguments, data));
  return from_integer(0);
}

TVMFFIAny call_write_pages(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor rows = arguments.tensor({"rows"});
  const Tensor slots = arguments.tensor({"slots"});
  const Tensor data = arguments.tensor({"pages"});
  const Pages pages = next_pages(arguments, data);
  return queue.run([&](const Context& context) { write_pages(pages, slots, rows, context); });
}

TVMFFIAny call_read_pages(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor data = arguments.tensor({"pages"});
  const Tensor slots = arguments.tensor({"slots"});
  const Tensor rows = arguments.tensor({"out"});
  const Pages pages = next_pages(arguments, data);
  return queue.run([&](const Context& context) { read_pages(pages, slots, rows, context); });
}

}  // namespace

Pages next_pages(Arguments& arguments, const Tensor& data) {
  return {data, next_format(arguments), arguments.integer("page_size")};
}

std::variant<Tensor, Pages> next_keys(Arguments& arguments, const Tensor& data) {
  if (!arguments.skip_none()) return next_pages(arguments, data);
  arguments.integer("page_size");
  return data;
}

SPARSETILE_EXPORT_TO_PYTHON(page_bytes, call_page_bytes)
SPARSETILE_EXPORT_TO_PYTHON(Pages, call_check_pages)
SPARSETILE_EXPORT_TO_PYTHON(write_pages, call_write_pages)
SPARSETILE_EXPORT_TO_PYTHON(read_pages, call_read_pages)

}  // namespace sparsetile::python
