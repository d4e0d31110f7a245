#include "attention/rotation.h"

#include <algorithm>
#include <complex>

#include "support/accuracy.h"

namespace sparsetile::test::attn {
namespace {

/// What a fast sine and cosine may add to a rotated number.
constexpr float kRotationError = 4e-6F;
/// A tie between two numbers this close moves no logit much.
constexpr float kHarmlessGap = 0x1p-11F;

std::int64_t place_of(const Call& call, std::int64_t b, const Extent& extent, std::int64_t j) {
  const std::int64_t from_end = extent.keys - j;
  if (call.has_positions && from_end <= extent.queries) {
    return call.positions.get_integer(extent.q_begin + extent.queries - from_end);
  }
  return j < call.places.get_integer(2 * b) ? j : j - call.places.get_integer(2 * b + 1);
}

std::vector<float> turned(const Call& call, std::int64_t b, std::int64_t place,
                          std::vector<float> key) {
  const std::int64_t pairs = call.frequencies.width();
  for (std::int64_t i = 0; i < pairs; ++i) {
    const double angle = static_cast<float>(place) * call.frequencies.get(b * pairs + i);
    float& x = key[call.interleaved ? 2 * i : i];
    float& y = key[call.interleaved ? 2 * i + 1 : i + pairs];
    const auto point = std::complex<double>(x, y) * std::polar<double>(call.rotation_factor, angle);
    x = static_cast<float>(point.real());
    y = static_cast<float>(point.imag());
  }
  return key;
}

}  // namespace

std::vector<float> rotated(const Call& call, std::int64_t b, const Extent& extent, std::int64_t j,
                           std::vector<float> key) {
  key = turned(call, b, place_of(call, b, extent, j), std::move(key));
  for (float& number : key) number = rounded_to(call.spec.key.dtype, number);
  return key;
}

void avoid_rounding_ties(Call& call, Random& random) {
  const auto is_near_tie = [dtype = call.spec.key.dtype](float x) {
    return rounded_to(dtype, x + kRotationError) - rounded_to(dtype, x - kRotationError) >
           kHarmlessGap;
  };
  const std::int64_t heads = call.spec.kv_heads;
  const std::vector<Extent> extents = call.extents();
  for (std::int64_t b = 0; b < std::ssize(extents); ++b) {
    for (std::int64_t n = 0; n < extents[b].keys * heads; ++n) {
      const std::int64_t row = call.key_row(b, extents[b], n / heads, n % heads);
      const std::int64_t place = place_of(call, b, extents[b], n / heads);
      while (row >= 0 &&
             std::ranges::any_of(turned(call, b, place, call.k.row(row)), is_near_tie)) {
        call.k.set_normal_row(row, Random(random.bits()));
      }
    }
  }
}

}  // namespace sparsetile::test::attn
