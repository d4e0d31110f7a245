#pragma once

// Seeded groups and layers.

#include <algorithm>

#include "moe/layer.h"

namespace sparsetile::test {

inline moe::GroupOptions random_options(Random& random, int ranks, Device device, bool on_model) {
  moe::GroupOptions options{.experts = random.pick({1, 2, 7, 24, 40, 600}),
                            .hidden = random.pick({1, 7, 100, 128, 264, 520, 2304}),
                            .top_k = random.pick({1, 2, 3, 6, 8, 17}),
                            .max_tokens = random.between(1, on_model ? 9 : 70),
                            .device = device,
                            .tag_words = random.pick({0, 0, 1, 70})};
  // The model would compile two more kernels for float16.
  if (!on_model && random.one_in(2)) options.dtype = DType::kFloat16;
  if (device.type == DeviceType::kCpu && random.one_in(3)) options.dtype = DType::kFloat32;
  if (options.hidden > 1000) options.top_k = std::min<std::int64_t>(options.top_k, 3);
  const std::int64_t nodes = random.between(1, 3);
  for (int rank = 0; rank < ranks; ++rank) {
    options.nodes.push_back(10 * static_cast<int>(random.between(1, nodes)));
  }
  const bool scattered = random.one_in(2);
  for (int expert = 0; scattered && expert < options.experts; ++expert) {
    options.placement.push_back(static_cast<int>(random.between(0, ranks - 1)));
  }
  if (options.experts < 8 && random.one_in(3)) {
    options.rows_per_expert = ranks * options.max_tokens * options.top_k;
  } else if (options.experts < 100) {
    options.align = random.pick({1, 3, 16});
  }
  if (random.one_in(2))
    options.ring_tokens = random.between(options.max_tokens / 3 + 1, options.max_tokens);
  if (random.one_in(2)) options.max_sms = random.between(1, 9);
  return options;
}

/// Also settles whether the group takes only FP8.
inline Layer random_layer(Random& random, int ranks, moe::GroupOptions& options) {
  Layer layer{.tokens = {},
              .seed = random.bits() >> 40,
              .form = random.pick({TokenForm::kPlain, TokenForm::kFp8, TokenForm::kQuantised}),
              .odd_arrays = random.one_in(2)};
  for (int rank = 0; rank < ranks; ++rank) {
    layer.tokens.push_back(random.one_in(2) ? options.max_tokens
                                            : random.between(0, options.max_tokens));
  }
  options.fp8_only = layer.form != TokenForm::kPlain && random.one_in(2);
  return layer;
}

}  // namespace sparsetile::test
