#include <sparsetile/sparsetile.h>

// Succeeds if the shared library answers, and its typed errors can be caught outside it.
int main() {
  if (sparsetile::version().empty() || sparsetile::info().cpu.threads < 1) return 1;
  try {
    sparsetile::sparse_mla({}, {}, {}, {});
  } catch (const sparsetile::InvalidArgument&) {
    return 0;
  }
  return 1;
}
