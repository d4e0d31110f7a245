#include "gpu/architecture.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <limits>

#include "core/errors.h"

namespace sparsetile::gpu {
namespace {

constexpr int kOldest = kArchitectures[0];

/// Whether the card has the instructions that the planned architecture's kernels use.
bool can_run_as(int card, int planned) {
  if (planned == kHopper) return card == kHopper;
  if (planned > kHopper) return card >= kHopper;
  return card >= (planned == kAda ? kAda : kOldest);
}

/// The newest architecture up to the card's own whose instructions and shared memory it has.
int nearest_architecture(const DeviceFacts& card) {
  int nearest = kOldest;
  for (const int planned : kArchitectures) {
    if (planned <= card.architecture && can_run_as(card.architecture, planned) &&
        shared_bytes_of(planned) <= card.shared_bytes) {
      nearest = planned;
    }
  }
  return nearest;
}

}  // namespace

std::string compiler_name(const Target& target) {
  return fmt::format("sm_{}{}", target.card, target.planned == kHopper ? "a" : "");
}

std::string_view path_name(int planned) { return planned == kHopper ? "hopper" : "portable"; }

std::optional<int> parse_architecture(std::string_view name) {
  constexpr std::string_view kPrefix = "sm_";
  if (!name.starts_with(kPrefix)) return std::nullopt;
  name.remove_prefix(kPrefix.size());
  if (name.ends_with('a')) name.remove_suffix(1);
  int number = 0;
  const char* end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data(), end, number);
  if (error != std::errc() || stop != end || number <= 0) return std::nullopt;
  return number;
}

std::optional<int> forced_architecture() {
  const char* name = std::getenv("SPARSETILE_ARCH");
  if (name == nullptr || *name == '\0') return std::nullopt;
  const std::optional<int> number = parse_architecture(name);
  if (!number || std::ranges::count(kArchitectures, *number) == 0) {
    fail<InvalidArgument>(
        "cuda", "SPARSETILE_ARCH is '{}', expected sm_80, sm_86, sm_89, sm_90a, sm_100 or sm_120",
        name);
  }
  return number;
}

DeviceFacts plan_card(const DeviceFacts& card, std::optional<int> forced, std::string_view name) {
  if (card.architecture < kOldest) {
    fail<Unsupported>("cuda", "{} is an sm_{} card, expected sm_{} (Ampere) or newer", name,
                      card.architecture, kOldest);
  }
  if (forced && !can_run_as(card.architecture, *forced)) {
    fail<Unsupported>("cuda",
                      "SPARSETILE_ARCH is {}, but {} is an sm_{} card, which lacks instructions "
                      "that those kernels use",
                      compiler_name({*forced, *forced}), name, card.architecture);
  }
  const int planned = forced.value_or(nearest_architecture(card));
  return {planned, card.multiprocessors, std::min(card.shared_bytes, shared_bytes_of(planned))};
}

Target target_for(int card) {
  const DeviceFacts facts{card, 1, std::numeric_limits<int>::max()};
  return {plan_card(facts, forced_architecture(), "the target").architecture, card};
}

void check_grid(const Grid& grid, const DeviceFacts& facts) {
  constexpr std::int64_t kMaxBlocks = std::numeric_limits<std::int32_t>::max();
  if (grid.blocks < 0 || grid.blocks > kMaxBlocks) {
    fail<Unsupported>("cuda", "a launch of {} blocks, expected at most {}", grid.blocks,
                      kMaxBlocks);
  }
  if (grid.shared_bytes < 0 || grid.shared_bytes > facts.shared_bytes) {
    fail<Unsupported>("cuda",
                      "a launch with {} bytes of shared memory, expected at most {} as sm_{}",
                      grid.shared_bytes, facts.shared_bytes, facts.architecture);
  }
}

}  // namespace sparsetile::gpu
