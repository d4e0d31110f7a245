#include "probe.h"

#include <algorithm>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <string>

#include "probe_source.h"
#include "sparsetile/runtime.h"

namespace sparsetile::probe {

std::vector<gpu::KernelSpec> kernels(int architecture) {
  const auto spec = [](const std::string& function, int threads) {
    return gpu::KernelSpec{.name = "probe_" + function.substr(0, function.find('<')),
                           .header = "device/types.h",
                           .function = "probe::" + function,
                           .params = "probe::Params",
                           .threads = threads,
                           .source = kProbeSource};
  };
  std::vector<gpu::KernelSpec> all{
      spec("warps", 64),         spec("barriers", 384),    spec("atomics", 64),
      spec("last_block", 32),    spec("relay", 32),        spec("signals", 64),
      spec("words", 256),        spec("arithmetic", 32),   spec("e4m3_conversions", 256),
      spec("matrices", 32),      spec("handover", 64),     spec("own_copies", 32),
      spec("chosen_stores", 32), spec("warp_products", 64)};
  if (architecture != gpu::kHopper) return all;
  all.insert(all.end(), {spec("tensor_copy", 32), spec("bulk_copies", 32),
                         spec("product<device::Half::kBFloat16>", 128),
                         spec("product<device::Half::kFloat16>", 128),
                         spec("e4m3_product<72>", 128), spec("e4m3_product<128>", 128),
                         spec("e4m3_product<136>", 128), spec("two_products", 128)});
  return all;
}

gpu::KernelSpec kernel(std::string_view function) {
  const std::string qualified = "probe::" + std::string(function);
  for (const gpu::KernelSpec& spec : kernels(gpu::kHopper)) {
    if (spec.function == qualified) return spec;
  }
  throw std::invalid_argument("there is no " + qualified);
}

Params with_args(const std::vector<int>& args) {
  Params params{};
  std::copy(args.begin(), args.end(), params.arg);
  return params;
}

gpu::Buffer upload(const Words& words) {
  gpu::Buffer buffer(0, words.size() * sizeof(u32));
  gpu::copy_to_device(0, buffer.data(), words.data(), buffer.bytes());
  return buffer;
}

Words download(const gpu::Buffer& buffer) {
  Words words(buffer.bytes() / sizeof(u32));
  gpu::copy_to_host(0, words.data(), buffer.data(), buffer.bytes());
  return words;
}

Words run(const gpu::KernelSpec& spec, const gpu::Grid& grid, const Words& in, int out_words,
          const Params& arguments) {
  const gpu::DeviceScope scope(0);
  const gpu::Buffer input = upload(in);
  const gpu::Buffer output = upload(Words(out_words));
  Params params = arguments;
  params.in = static_cast<const u32*>(input.data());
  params.out = static_cast<u32*>(output.data());
  gpu::launch(gpu::load_kernel(spec, 0), grid, &params, nullptr);
  gpu::synchronize(0);
  return download(output);
}

Words random_words(int count) {
  Words words(count);
  std::generate(words.begin(), words.end(), std::mt19937(count));
  return words;
}

u16 half_at(const Words& words, std::int64_t index) {
  return static_cast<u16>(words.at(index / 2) >> (index % 2 * 16));
}

void set_half(Words& words, std::int64_t index, u16 bits) {
  words.at(index / 2) ^= static_cast<u32>(half_at(words, index) ^ bits) << (index % 2 * 16);
}

void OnDevice::SetUp() {
  static const CudaInfo cuda = info().cuda;
  if (cuda.available) return;
  const char* required = std::getenv("SPARSETILE_REQUIRE_GPU");
  if (required != nullptr && std::string_view(required) == "1") FAIL() << cuda.reason;
  GTEST_SKIP() << cuda.reason;
}

int architecture() { return gpu::device_facts(0).architecture; }

void OnHopper::SetUp() {
  OnDevice::SetUp();
  if (IsSkipped() || HasFatalFailure()) return;
  if (architecture() != gpu::kHopper) GTEST_SKIP() << "only Hopper has these instructions";
}

}  // namespace sparsetile::probe
