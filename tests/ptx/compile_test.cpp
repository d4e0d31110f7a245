#include "gpu/compile.h"
#include "gpu/kernel_report.h"
#include "probe.h"
#include "sparsetile/runtime.h"

namespace sparsetile::probe {
namespace {

// This also leaves the probes in the disk cache, ready for a run on a card.
TEST(PtxProbes, CompileForTheCard) {
  if (info().cuda.nvrtc_version.empty()) GTEST_SKIP() << "NVRTC is missing";
  gpu::compile_all(kernels(), gpu::kHopperTarget,
                   [](const gpu::KernelSpec& spec, const gpu::CompiledKernel& compiled) {
                     const gpu::KernelReport report = gpu::parse_report(compiled.image.log);
                     EXPECT_FALSE(report.serialized_wgmma) << spec.function;
                     // With fewer, the pool could not give what its warpgroups wait for.
                     if (spec == kernel("barriers")) {
                       EXPECT_EQ(report.registers, 168);
                     }
                   });
}

}  // namespace
}  // namespace sparsetile::probe
