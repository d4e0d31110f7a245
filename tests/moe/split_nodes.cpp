#include "moe/split_nodes.h"

#include <gtest/gtest.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "gpu/memory.h"
#include "moe/engine.h"

namespace sparsetile::test {
namespace {

struct PostOffice {
  std::mutex mutex;
  std::condition_variable posted;
  /// By sender and receiver.
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> boxes;
};

class SplitTransport : public moe::Transport {
 public:
  SplitTransport(const moe::Group& group, int rank, std::unique_ptr<moe::Transport> threads,
                 std::shared_ptr<PostOffice> office)
      : rank_(rank),
        timeout_(group.options().timeout),
        threads_(std::move(threads)),
        office_(std::move(office)) {
    for (int peer = 0; peer < group.ranks(); ++peer) {
      windows_.push_back(group.node_of(peer) == group.node_of(rank) ? threads_->windows()[peer]
                                                                    : nullptr);
    }
  }

  std::span<std::byte* const> windows() const override { return windows_; }
  void reach(moe::Mark mark) override { threads_->reach(mark); }
  std::optional<int> await(moe::Mark mark) override { return threads_->await(mark); }

  void exchange(std::span<const moe::Message> sends, std::span<const moe::Message> receives,
                void* stream) override {
    for (const moe::Message& send : sends) {
      std::vector<std::byte> letter(send.bytes);
      gpu::copy_to_host(0, letter.data(), send.data, send.bytes, stream);
      const std::scoped_lock lock(office_->mutex);
      office_->boxes[{rank_, send.peer}].push_back(std::move(letter));
      office_->posted.notify_all();
    }
    for (const moe::Message& receive : receives) {
      const std::vector<std::byte> letter = collect(receive.peer);
      if (letter.empty()) continue;
      ASSERT_EQ(letter.size(), receive.bytes);
      gpu::copy_to_device(0, receive.data, letter.data(), letter.size(), stream);
    }
  }

 private:
  /// Empty if it has not come in time.
  std::vector<std::byte> collect(int sender) {
    std::unique_lock lock(office_->mutex);
    auto& box = office_->boxes[{sender, rank_}];
    if (!office_->posted.wait_for(lock, std::chrono::duration<double>(timeout_),
                                  [&] { return !box.empty(); })) {
      return {};
    }
    std::vector<std::byte> letter = std::move(box.front());
    box.pop_front();
    return letter;
  }

  int rank_;
  double timeout_;
  std::unique_ptr<moe::Transport> threads_;
  std::shared_ptr<PostOffice> office_;
  std::vector<std::byte*> windows_;
};

}  // namespace

std::vector<moe::Rank> split_group(int ranks, const moe::GroupOptions& options, bool keeps_order) {
  const moe::Group group("split_group", ranks, options);
  std::vector<std::size_t> bytes(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    bytes[rank] = moe::gpu_footprint(group, rank).buffer_bytes;
  auto threads = moe::thread_transports(std::vector(ranks, options.device), bytes, options.timeout);
  if (!keeps_order) threads[0]->expect_graphs();
  const auto office = std::make_shared<PostOffice>();
  std::vector<moe::Rank> members;
  members.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    members.emplace_back(moe::make_gpu_engine(
        group, rank,
        std::make_unique<SplitTransport>(group, rank, std::move(threads[rank]), office), ranks));
  }
  return members;
}

}  // namespace sparsetile::test
