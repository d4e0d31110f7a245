#include "gpu/kernel_source.h"

#include <fmt/format.h>

namespace sparsetile::gpu {

std::string kernel_source(const KernelSpec& spec, int architecture) {
  // The alias keeps the commas of a template's arguments out of the macro's argument list.
  return fmt::format(
      "#define ST_ARCH {architecture}\n"
      "#include \"{header}\"\n{source}"
      "namespace sparsetile {{\n"
      "using KernelParams = {params};\n"
      "ST_KERNEL({name}, KernelParams, {threads}, {resident_blocks}) {{ {function}(params); }}\n"
      "}}\n",
      fmt::arg("architecture", architecture), fmt::arg("header", spec.header),
      fmt::arg("params", spec.params), fmt::arg("name", spec.name),
      fmt::arg("threads", spec.threads), fmt::arg("resident_blocks", spec.resident_blocks),
      fmt::arg("function", spec.function), fmt::arg("source", spec.source));
}

}  // namespace sparsetile::gpu
