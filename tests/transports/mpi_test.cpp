// Every one of four processes that mpirun starts runs all of these, in the same order.

#include <dlfcn.h>
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cstring>
#include <numeric>
#include <thread>

#include "core/tensor.h"
#include "moe/collective.h"
#include "moe/layer.h"
#include "moe/transports/mpi_library.h"
#include "sparsetile/moe_mpi.h"
#include "support/backend.h"

namespace sparsetile::test {
namespace {

constexpr int kProcesses = 4;
constexpr double kShortSeconds = 1;

/// The Fortran handle of MPI_COMM_WORLD.
int world() { return moe::mpi().is_open_mpi ? 0 : 0x44000000; }

void discard_greeting(int peer) {
  const moe::Mpi& mpi = moe::mpi();
  char greeting = 0;
  moe::Mpi::Handle request = 0;
  mpi.receive.status(&greeting, 1, mpi.byte_type, peer, 32767, mpi.communicator(world()), &request);
  moe::Mpi::Status ignored{};
  for (int ended = 0; ended == 0;) mpi.test.status(&request, &ended, &ignored);
}

moe::GroupOptions mpi_options(std::vector<int> nodes) {
  return {.experts = 14, .hidden = 264, .top_k = 4, .max_tokens = 20, .nodes = std::move(nodes)};
}

const Layer kMpiLayer{.tokens = {20, 0, 7, 13}};

class OverMpi : public testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(everyone.ranks, kProcesses); }
  /// A rank that sat a test out stays silent until the others have given up.
  void TearDown() override { moe::gather(everyone, 0); }

  const moe::Communicator everyone = moe::mpi_communicator(world());
};

TEST_F(OverMpi, MessagesMatchInOrder) {
  const auto words = [](int from, int to, int count) {
    std::vector<int> made(count);
    std::iota(made.begin(), made.end(), 10 * from + to);
    return made;
  };
  std::vector<std::vector<int>> sent;
  std::vector<std::vector<int>> received;
  std::vector<std::vector<int>> expected;
  std::vector<moe::Message> sends;
  std::vector<moe::Message> receives;
  for (const int count : {300000, 1}) {
    for (int peer = 0; peer < kProcesses; ++peer) {
      if (peer == everyone.rank) continue;
      const std::size_t bytes = count * sizeof(int);
      sends.push_back({peer, sent.emplace_back(words(everyone.rank, peer, count)).data(), bytes});
      receives.push_back({peer, received.emplace_back(count).data(), bytes});
      expected.push_back(words(peer, everyone.rank, count));
    }
  }
  everyone.exchange(sends, receives, 60);
  EXPECT_TRUE(received == expected);
  EXPECT_EQ(moe::gather(everyone, 7 * everyone.rank), (std::vector{0, 7, 14, 21}));
}

TEST_F(OverMpi, TwoNodesGiveTheBitsOfThreads) {
  const moe::GroupOptions options = mpi_options({0, 0, 1, 1});
  moe::Rank rank = moe::join(moe::mpi_communicator(world()), options);
  LayerPass pass(rank, kMpiLayer);
  EXPECT_TRUE(pass.run());
  EXPECT_EQ(rank.traffic().dispatch_payload_bytes, pass.expected_traffic().dispatch_payload_bytes);
  EXPECT_EQ(rank.traffic().combine_payload_bytes, pass.expected_traffic().combine_payload_bytes);

  std::vector<moe::Rank> threads = moe::local_group(kProcesses, options);
  on_each_rank(threads, [&](moe::Rank& thread) {
    LayerPass twin(thread, kMpiLayer);
    EXPECT_TRUE(twin.run());
    const std::int64_t numbers = element_count(pass.out.shape);
    if (thread.index() != rank.index() || numbers == 0) return;
    EXPECT_EQ(std::memcmp(twin.out.data, pass.out.data, 2 * numbers), 0);
  });
}

TEST_F(OverMpi, TakesAnyNodesAndSmallRings) {
  for (const std::vector<int>& nodes : {std::vector<int>{}, {0, 1, 0, 0}, {0, 1, 2, 3}}) {
    moe::GroupOptions options = mpi_options(nodes);
    options.ring_tokens = 4;
    moe::Rank rank = moe::join(moe::mpi_communicator(world()), options);
    EXPECT_TRUE(LayerPass(rank, {.tokens = kMpiLayer.tokens, .form = TokenForm::kFp8}).run());
  }
}

TEST_F(OverMpi, RanksThatDisagreeAllFailToJoin) {
  moe::GroupOptions options = mpi_options({});
  if (everyone.rank == 3) options.hidden = 8;
  EXPECT_TRUE(refuses<InvalidArgument>([&] { moe::join(everyone, options); }, "join",
                                       "hidden is 8 on rank 3"));
}

TEST_F(OverMpi, NamesARankThatFallsSilent) {
  for (const bool before_combine : {false, true}) {
    moe::GroupOptions options = mpi_options({0, 0, 1, 1});
    options.timeout = kShortSeconds;
    moe::Rank rank = moe::join(moe::mpi_communicator(world()), options);
    LayerPass pass(rank, kMpiLayer);
    if (before_combine) pass.dispatch();
    const auto call = [&] { before_combine ? pass.combine() : pass.dispatch(); };
    if (rank.index() != 1) {
      EXPECT_TRUE(refuses<Timeout>(call, "", "rank 1 "));
      EXPECT_THROW(pass.dispatch(), Timeout);
    }
    moe::gather(everyone, 0);
  }
}

TEST_F(OverMpi, RefusesBadArguments) {
  for (const int handle : {-1, 2, 12345}) {
    EXPECT_TRUE(refuses<InvalidArgument>([&] { moe::mpi_communicator(handle); }, "mpi_communicator",
                                         "expected the Fortran handle"));
  }
  EXPECT_TRUE(refuses<InvalidArgument>([] { moe::mpi_communicator(world(), 0); },
                                       "mpi_communicator", "timeout is 0"));
}

TEST_F(OverMpi, AllowsARankThatHasComeLongerThanTheTimeOutToJoin) {
  const moe::Communicator impatient = moe::mpi_communicator(world(), kShortSeconds);
  if (impatient.rank == 2) std::this_thread::sleep_for(std::chrono::milliseconds(1200));
  EXPECT_EQ(moe::join(impatient, mpi_options({})).index(), impatient.rank);
}

TEST_F(OverMpi, NamesARankThatNeverJoins) {
  if (everyone.rank == 2) {
    for (const int peer : {0, 1, 3}) discard_greeting(peer);
    return;
  }
  EXPECT_TRUE(
      refuses<Timeout>([] { moe::mpi_communicator(world(), kShortSeconds); }, "mpi", "rank 2 "));
}

}  // namespace
}  // namespace sparsetile::test

/// Loads MPI as mpi4py does, so that the test needs no MPI to build. The argument names another
/// library than Open MPI's.
int main(int argc, char** argv) {
  using sparsetile::gpu::Symbol;
  testing::InitGoogleTest(&argc, argv);
  void* library = dlopen(argc > 1 ? argv[1] : "libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) {
    fmt::print("skipped: {}\n", sparsetile::gpu::loader_error());
    return 77;
  }
  Symbol<int*, char***>(library, "MPI_Init").status(nullptr, nullptr);
  const int status = RUN_ALL_TESTS();
  Symbol<>(library, "MPI_Finalize").status();
  return status;
}
