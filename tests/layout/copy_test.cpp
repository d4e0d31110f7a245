#include "layout/copy.h"

#include "core/tensor.h"
#include "gpu/launch.h"
#include "support/array.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

using StridedCopy = BackendTest;

TEST_P(StridedCopy, KeepsEveryBit) {
  const gpu::DeviceScope scope(device().index);
  for (int seed = 0; seed < seeds(60, 200); ++seed) {
    Random random(seed);
    std::vector<std::int64_t> extents(random.between(0, Dims::kMaxRank - 1));
    for (std::int64_t& extent : extents) extent = random.between(1, extents.size() > 3 ? 2 : 5);
    extents.push_back(random.pick<std::int64_t>({0, 8, 64, 576, random.between(1, 70)}));
    const Dims shape(extents);
    Array source(DType::kBFloat16, shape, input_layout(random));
    Array target(DType::kBFloat16, shape, result_layout(random), Array::Role::kResult);
    source.fill_normal(random);
    layout::copy_on_gpu(source.on(device()), target.on(device()), nullptr);
    target.fetch();
    ASSERT_TRUE(target.bytes() == source.bytes() && target.is_poison_outside())
        << "seed " << seed << ", shape " << to_string(shape);
  }
}

SPARSETILE_TEST_ON(StridedCopy, Backend::kGpu);

}  // namespace
}  // namespace sparsetile::test
