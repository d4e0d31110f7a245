#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "gpu/launch.h"

// Which of kArchitectures a card plans and runs as. docs/cards.md has the rules.

namespace sparsetile::gpu {

/// What a kernel is compiled for.
struct Target {
  /// One of kArchitectures, which the kernel sees as ST_ARCH.
  int planned = 0;
  /// The compute capability, times ten, of the card that runs the code.
  int card = 0;
};

inline constexpr Target kHopperTarget{kHopper, kHopper};

/// The compiler's name for the target. Only Hopper's own path gets "sm_90a", so an H100 that runs
/// as another card cannot use `wgmma` unnoticed.
std::string compiler_name(const Target& target);

/// "hopper" or "portable".
std::string_view path_name(int planned);

/// The number in a name such as "sm_89" or "sm_90a".
std::optional<int> parse_architecture(std::string_view name);

/// The architecture that SPARSETILE_ARCH names, if it is set. Throws InvalidArgument when that is
/// not one of kArchitectures.
std::optional<int> forced_architecture();

/// What plans see of a card, given what the driver says of it. Throws Unsupported when the card is
/// too old, or lacks what `forced` needs; the message calls it `name`.
DeviceFacts plan_card(const DeviceFacts& card, std::optional<int> forced, std::string_view name);

/// The target of a card that need not be present. It follows SPARSETILE_ARCH, as calls do.
Target target_for(int card);

/// Throws Unsupported if the planned card could not run the grid.
void check_grid(const Grid& grid, const DeviceFacts& facts);

}  // namespace sparsetile::gpu
