#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace sparsetile::test {

/// The suites of the operations run on the fastest instruction set only. This one runs on each.
class CpuKernels : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const auto supported = cpu::supported_kernels();
    const auto found = std::ranges::find(supported, GetParam(), &cpu::Kernels::name);
    if (found == supported.end()) GTEST_SKIP() << "this processor does not run " << GetParam();
    cpu::use_kernels(*found);
  }

  void TearDown() override {
    cpu::use_kernels(cpu::supported_kernels().front());
    cpu::set_threads(0);
  }
};

}  // namespace sparsetile::test
