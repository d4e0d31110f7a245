#pragma once

#include <span>

namespace sparsetile::gpu {

struct EmbeddedSource {
  /// As an #include names it: relative to src/.
  const char* path;
  const char* text;
};

/// Every file that a kernel may include. The build generates the definition.
std::span<const EmbeddedSource> embedded_sources();

}  // namespace sparsetile::gpu
