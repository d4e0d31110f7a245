#include "gpu/compile.h"
#include "gpu/kernel_report.h"
#include "probe.h"
#include "sparsetile/error.h"
#include "sparsetile/runtime.h"

namespace sparsetile::probe {
namespace {

// This also leaves the probes in the disk cache, ready for a run on a card.
TEST(PtxProbes, CompileForTheCard) {
  if (info().cuda.nvrtc_version.empty()) GTEST_SKIP() << "NVRTC is missing";
  gpu::compile_all(kernels(gpu::kHopper), gpu::kHopperTarget,
                   [](const gpu::KernelSpec& spec, const gpu::CompiledKernel& compiled) {
                     const gpu::KernelReport report = gpu::parse_report(compiled.image.log);
                     EXPECT_FALSE(report.serialized_wgmma) << spec.function;
                     // With fewer, the pool could not give what its warpgroups wait for.
                     if (spec == kernel("barriers")) {
                       EXPECT_EQ(report.registers, 168);
                     }
                   });
}

TEST(PtxProbes, CompileForTheOldestCard) {
  if (info().cuda.nvrtc_version.empty()) GTEST_SKIP() << "NVRTC is missing";
  gpu::compile_all(kernels(80), {80, 80},
                   [](const gpu::KernelSpec&, const gpu::CompiledKernel&) {});
}

// The card could run them all, so only the plan can be what refuses.
TEST(PtxProbes, InstructionsThatThePlannedCardLacksDoNotCompile) {
  if (info().cuda.nvrtc_version.empty()) GTEST_SKIP() << "NVRTC is missing";
  for (const std::string call :
       {"ptx::wgmma_commit()", "ptx::wait_for_tensor_stores()", "ptx::shrink_registers<40>()",
        "ptx::mbarrier_expect_bytes(0, 16)", "float d[4]{}; ptx::mma_e4m3(d, {0}, {0})"}) {
    gpu::KernelSpec spec = kernel("warps");
    spec.function = "misuse";
    spec.source +=
        "namespace sparsetile { ST_DEVICE void misuse(const probe::Params&) { " + call + "; } }";
    try {
      gpu::compile(spec, {80, gpu::kHopper});
      ADD_FAILURE() << call << " compiles";
    } catch (const DeviceError& error) {
      EXPECT_NE(std::string(error.what()).find("static assertion"), std::string::npos)
          << error.what();
    }
  }
}

}  // namespace
}  // namespace sparsetile::probe
