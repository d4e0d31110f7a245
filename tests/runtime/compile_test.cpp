#include "gpu/compile.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>

#include "gpu/kernel_list.h"
#include "gpu/kernel_report.h"
#include "scratch.h"
#include "small_kernels.h"
#include "sparsetile/error.h"

namespace sparsetile::gpu {
namespace {

using test::adding_kernel;
using test::small_kernel;
using testing::HasSubstr;
using testing::ThrowsMessage;

class CompileTest : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_NVRTC(); }

  /// No folder can be made below a file.
  std::filesystem::path unwritable_folder() const {
    std::ofstream(scratch.folder() / "file") << "text";
    return scratch.folder() / "file" / "cache";
  }

  const test::ScratchCache scratch{};
};

KernelReport report_of(const KernelSpec& spec) {
  return parse_report(compile(spec, kHopperTarget).image.log);
}

TEST_F(CompileTest, CompilesOnce) {
  const CompiledKernel first = compile(adding_kernel(1), kHopperTarget);
  const CompiledKernel second = compile(adding_kernel(1), kHopperTarget);
  EXPECT_TRUE(first.image.cubin.starts_with("\177ELF"));
  EXPECT_FALSE(first.was_cached);
  EXPECT_TRUE(second.was_cached);
  EXPECT_EQ(first.image, second.image);
}

TEST_F(CompileTest, KeepsVariantsAndTargetsApart) {
  KernelSpec narrow = adding_kernel(1);
  narrow.threads = 32;
  compile(adding_kernel(1), kHopperTarget);
  EXPECT_FALSE(compile(adding_kernel(2), kHopperTarget).was_cached);
  EXPECT_FALSE(compile(narrow, kHopperTarget).was_cached);
  EXPECT_FALSE(compile(adding_kernel(1), {80, 80}).was_cached);
  EXPECT_FALSE(compile(adding_kernel(1), {80, 86}).was_cached);
  EXPECT_FALSE(compile(adding_kernel(1), {86, 86}).was_cached);
}

TEST_F(CompileTest, AForcedH100SeesThePlannedCardAndHasNoWgmma) {
  EXPECT_NO_THROW(
      compile(small_kernel("static_assert(ST_ARCH == 89 && __CUDA_ARCH__ == 900);"), {89, 90}));
  const KernelSpec fence = small_kernel(R"(asm volatile("wgmma.fence.sync.aligned;");)");
  EXPECT_NO_THROW(compile(fence, kHopperTarget));
  EXPECT_THROW(compile(fence, {100, 90}), DeviceError);
}

TEST_F(CompileTest, RepairsADamagedEntry) {
  compile(adding_kernel(1), kHopperTarget);
  std::filesystem::resize_file(scratch.files().at(0), 100);
  EXPECT_FALSE(compile(adding_kernel(1), kHopperTarget).was_cached);
  EXPECT_TRUE(compile(adding_kernel(1), kHopperTarget).was_cached);
}

TEST_F(CompileTest, WorksWithoutAWritableCache) {
  const test::ScopedVariable folder("SPARSETILE_CACHE_DIR", unwritable_folder().c_str());
  const CompiledKernel kernel = compile(adding_kernel(1), kHopperTarget);
  EXPECT_TRUE(kernel.image.cubin.starts_with("\177ELF"));
  EXPECT_TRUE(kernel.store_error);
}

TEST_F(CompileTest, AnErrorCarriesTheLogAndIsNotKept) {
  EXPECT_THAT([] { compile(small_kernel("*words = nonsense;"), kHopperTarget); },
              ThrowsMessage<DeviceError>(HasSubstr("\"nonsense\" is undefined")));
  EXPECT_TRUE(scratch.files().empty());
}

TEST_F(CompileTest, ReportsAStackFrame) {
  const KernelReport report = report_of(small_kernel(R"(
      u32 counts[64] = {};
      for (u32 i = 0; i < words[0]; ++i) ++counts[words[i] % 64];
      words[0] = counts[words[1] % 64];)"));
  EXPECT_GE(report.stack_bytes, 256);
  EXPECT_EQ(report.spill_bytes, 0);
}

TEST_F(CompileTest, ReportsSpills) {
  KernelSpec spec = small_kernel(R"(
      u32 live[64];
      ST_UNROLL for (int i = 0; i < 64; ++i) live[i] = words[ptx::thread_index() + 128 * i];
      ptx::sync_block();
      ST_UNROLL for (int i = 0; i < 64; ++i) words[ptx::thread_index() + 129 * i] = live[i];)");
  spec.resident_blocks = 16;
  const KernelReport report = report_of(spec);
  EXPECT_EQ(report.registers, 32);
  EXPECT_GT(report.spill_bytes, 0);
}

TEST_F(CompileTest, ReportsSerializedWgmma) {
  const auto serialized = [](const std::string& steps) {
    const std::string before = R"cuda(
        float d[4] = {};
        const auto multiply = [&] {
          asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"
                       " {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                       : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(1ULL));
        };
        asm volatile("wgmma.fence.sync.aligned;");)cuda";
    const std::string after = R"cuda(
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
        words[1] = d[0] + d[1] + d[2] + d[3];)cuda";
    return report_of(small_kernel(before + steps + after)).serialized_wgmma;
  };
  EXPECT_FALSE(serialized("multiply(); multiply();"));
  EXPECT_TRUE(serialized("multiply(); d[0] = words[3]; multiply();"));
  EXPECT_TRUE(serialized("for (u32 i = 0; i < words[0]; ++i) { multiply(); d[0] *= d[1]; }"));
}

TEST_F(CompileTest, PrecompileRefusesAnUnwritableCache) {
  const test::ScopedVariable folder("SPARSETILE_CACHE_DIR", unwritable_folder().c_str());
  EXPECT_THAT([] { precompile(); }, ThrowsMessage<DeviceError>(HasSubstr("file/cache")));
}

TEST(Precompile, RefusesOtherArchitectures) {
  EXPECT_THAT([] { precompile("sm_70"); },
              ThrowsMessage<Unsupported>(HasSubstr("'sm_70', expected sm_80 or newer")));
}

void expect_in_registers(const KernelSpec& spec, const CompiledKernel& kernel) {
  SCOPED_TRACE(spec.function + "\n" + kernel.image.log);
  const KernelReport report = parse_report(kernel.image.log);
  fmt::print("{:3} registers  {}\n", report.registers, spec.function);
  EXPECT_GT(report.registers, 0);
  EXPECT_EQ(report.spill_bytes, 0);
  EXPECT_EQ(report.stack_bytes, 0);
  EXPECT_FALSE(report.serialized_wgmma);
  EXPECT_THAT(kernel.image.log, testing::Not(HasSubstr("Performance Loss")));
}

// These use the user's cache, whose entries keep the report, so only changed kernels cost time.

TEST(TunedKernels, PrecompileAndStayInRegisters) {
  SKIP_WITHOUT_NVRTC();
  const test::ScopedVariable unforced("SPARSETILE_ARCH", "");
  const std::vector<KernelSpec> specs = tuned_kernels(kHopper);
  int reports = 0;
  const int total = precompile("sm_90a", [&](const PrecompileProgress& progress) {
    EXPECT_EQ(progress.kernel, specs.at(reports).function);
    EXPECT_EQ(progress.done, ++reports);
  });
  ASSERT_GT(total, 0);
  EXPECT_EQ(reports, total);

  compile_all(specs, kHopperTarget, [](const KernelSpec& spec, const CompiledKernel& kernel) {
    EXPECT_TRUE(kernel.was_cached) << spec.function;
    expect_in_registers(spec, kernel);
  });
}

/// One variant of each portable kernel, a different one for each architecture. Kernels that Hopper
/// runs too are taken only for the oldest, which has the fewest instructions.
std::vector<KernelSpec> sample_of_kernels(int architecture) {
  const std::vector<KernelSpec> on_hopper = tuned_kernels(kHopper);
  std::map<std::string, std::vector<KernelSpec>> by_header;
  for (const KernelSpec& spec : tuned_kernels(architecture)) {
    if (architecture == kArchitectures[0] || spec.name.ends_with("portable") ||
        std::ranges::count(on_hopper, spec.header, &KernelSpec::header) == 0) {
      by_header[spec.header].push_back(spec);
    }
  }
  const auto turn = std::ranges::find(kArchitectures, architecture) - std::begin(kArchitectures);
  std::vector<KernelSpec> sample;
  sample.reserve(by_header.size());
  for (const auto& [header, variants] : by_header) {
    sample.push_back(variants[turn * variants.size() / std::size(kArchitectures)]);
  }
  return sample;
}

class PortableKernels : public testing::TestWithParam<int> {};

TEST_P(PortableKernels, StayInRegisters) {
  SKIP_WITHOUT_NVRTC();
  const int architecture = GetParam();
  const bool all = std::getenv("SPARSETILE_ALL_KERNELS") != nullptr;
  const std::vector<KernelSpec> specs =
      all ? tuned_kernels(architecture) : sample_of_kernels(architecture);
  ASSERT_FALSE(specs.empty());
  compile_all(specs, {architecture, architecture}, expect_in_registers);
}

INSTANTIATE_TEST_SUITE_P(, PortableKernels, testing::Values(80, 86, 89, 100, 120),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace sparsetile::gpu
