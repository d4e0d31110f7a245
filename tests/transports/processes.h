#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "sparsetile/moe.h"

namespace sparsetile::test {

/// Runs `body` in `ranks` child processes, and fails unless each passes its expectations or dies by
/// `die`. They gather through shared memory, and NCCL takes each for a host of its own.
void in_processes(int ranks, const std::function<void(const moe::Communicator&)>& body);

/// Ends a child as a crash would.
[[noreturn]] void die();

/// Waits until all ranks have called it.
void meet(const moe::Communicator& communicator);

/// Skips without a card, or fails under SPARSETILE_REQUIRE_GPU=1.
class GpuProcessTest : public testing::Test {
 protected:
  void SetUp() override;
};

}  // namespace sparsetile::test
