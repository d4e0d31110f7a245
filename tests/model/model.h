#pragma once

// What a test may ask of the host model, beyond the library's own gpu/ headers.

#include <cstdint>

namespace sparsetile::model {

/// SPARSETILE_MODEL_SEED, or zero.
std::uint64_t environment_seed();

/// Restarts the schedules: the launches that follow depend only on this seed and on their order.
void set_seed(std::uint64_t seed);

}  // namespace sparsetile::model
