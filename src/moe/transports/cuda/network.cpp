#include "moe/transports/cuda/network.h"

#include <fmt/ranges.h>

#include <bit>
#include <chrono>
#include <memory>

#include "gpu/cuda/driver.h"
#include "gpu/launch.h"
#include "gpu/memory.h"
#include "gpu/staging.h"
#include "gpu/timing.h"
#include "moe/collective.h"

namespace sparsetile::moe {
namespace {

/// NCCL's closing lasts until the graphs that use it are gone, which may be after the rank.
constexpr double kClosingSeconds = 2;
constexpr int kMostNcclBlocks = 32;

/// NCCL_COMM_BLOCKING=0 makes any call return before it has taken effect.
int settled(Nccl::Handle handle, int status) {
  while (status == Nccl::kInProgress) {
    std::this_thread::yield();
    if (const int failure = nccl().state.status(handle, &status); failure != 0) return failure;
  }
  return status;
}

int queue_messages(Nccl::Handle handle, std::span<const Message> sends,
                   std::span<const Message> receives, void* stream) {
  const Nccl& library = nccl();
  int status = library.begin_group.status();
  if (status != 0) return status;
  const auto add = [&](const auto& call, std::span<const Message> messages) {
    for (const Message& message : messages) {
      if (status != 0) return;
      status = call.status(message.data, message.bytes, Nccl::kBytes, message.peer, handle, stream);
    }
  };
  add(library.send, sends);
  add(library.receive, receives);
  const int ending = settled(handle, library.end_group.status());
  return status != 0 ? status : ending;
}

/// NCCL connects two ranks at their first message, and blocks the host until both have come.
void greet(Nccl::Handle handle, int device, const std::vector<int>& peers) {
  const gpu::Buffer bytes(device, peers.size() + 1);
  const gpu::Stream stream(device);
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (const int peer : peers) {
    sends.push_back({peer, bytes.data(), 1});
    receives.push_back({peer, static_cast<std::byte*>(bytes.data()) + sends.size(), 1});
  }
  nccl().require("connecting", queue_messages(handle, sends, receives, stream.handle()));
  gpu::synchronize(device, stream.handle());
}

void close_within(double seconds, const Nccl::Call<Nccl::Handle>& how, Nccl::Handle handle,
                  int device) noexcept {
  try {
    finishes_within(seconds, [how, handle, device] {
      const gpu::DeviceScope scope(device);
      how.status(handle);
    });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the process is ending.
  }
}

struct Invitation {
  Nccl::Id id;
  int max_sms = 0;
};

/// Rank 0's id, and the fewest multiprocessors that any rank allows.
Invitation invite(const Communicator& communicator, const GroupOptions& options) {
  Invitation mine{.id = {}, .max_sms = options.max_sms.value_or(INT_MAX)};
  together<DeviceError>(communicator, [&] {
    const Nccl& library = nccl();
    const gpu::DeviceScope scope(options.device.index);
    if (communicator.rank == 0) library.require("starting", library.make_id.status(&mine.id));
  });
  const std::vector<Invitation> all = gather(communicator, mine);
  return {all.front().id, std::ranges::min(all, {}, &Invitation::max_sms).max_sms};
}

Nccl::Handle connect(const Invitation& invitation, int rank, int ranks, int device,
                     const std::vector<int>& peers) {
  const gpu::DeviceScope scope(device);
  Nccl::Config config;
  if (invitation.max_sms < kMostNcclBlocks) {
    // NCCL would round up.
    config.max_blocks = static_cast<int>(std::bit_floor(static_cast<unsigned>(invitation.max_sms)));
  }
  Nccl::Handle handle = nullptr;
  const int status = nccl().connect.status(&handle, ranks, invitation.id, rank, &config);
  nccl().require("joining", settled(handle, status));
  try {
    greet(handle, device, peers);
  } catch (const Error&) {
    nccl().abort.status(handle);
    throw;
  }
  return handle;
}

}  // namespace

Network::Network(const Communicator& communicator, const GroupOptions& options,
                 std::vector<int> peers)
    : device_(options.device.index), timeout_(options.timeout), peers_(std::move(peers)) {
  const Invitation invitation = invite(communicator, options);
  try {
    together<DeviceError>(communicator, [&] {
      progress_.emplace(device_, sizeof(std::uint32_t));
      const auto made = std::make_shared<Nccl::Handle>();
      const double seconds = std::max(timeout_, kLeastSetUpSeconds);
      if (!finishes_within(seconds, [made, invitation, rank = communicator.rank,
                                     ranks = communicator.ranks, device = device_, peers = peers_] {
            *made = connect(invitation, rank, ranks, device, peers);
          })) {
        fail<Timeout>("join", "NCCL did not connect to ranks {} within {} s", peers_, seconds);
      }
      handle_ = *made;
      // The grace lets a forwarder, which gives up at the time-out, still say whom it waited for.
      watchdog_.emplace(*static_cast<std::uint32_t*>(progress_->data()),
                        timeout_ + std::min(1.0, timeout_ / 2), [this] { give_up(); });
    });
  } catch (const std::exception&) {
    if (handle_ != nullptr) close_within(kClosingSeconds, nccl().abort, handle_, device_);
    throw;
  }
}

Network::~Network() {
  watchdog_.reset();
  // Unlike an abort, this still delivers what has been sent.
  if (!given_up_) {
    close_within(was_captured_ ? kClosingSeconds : std::max(timeout_, kClosingSeconds),
                 nccl().destroy, handle_, device_);
  }
}

void Network::mark(std::uint32_t state, void* stream) const {
  gpu::driver().write_word(stream, progress_->data(), state, 0);
}

void Network::exchange(std::span<const Message> sends, std::span<const Message> receives,
                       void* stream) {
  const std::scoped_lock lock(in_use_);
  if (given_up_) return;
  const gpu::DeviceScope scope(device_);
  was_captured_ = was_captured_ || gpu::is_capturing(stream);
  mark(Watchdog::kBegun, stream);
  const int status = queue_messages(handle_, sends, receives, stream);
  mark(Watchdog::kEnded, stream);
  // With a peer gone, the kernels that follow find which.
  if (!given_up_ && status != Nccl::kRemoteError) nccl().require("sending", status);
}

void Network::give_up() noexcept {
  int status = 0;
  nccl().state.status(handle_, &status);
  last_status_ = status;
  given_up_ = true;
  // A call that still holds the lock by then is stuck too, and only the abort ends it.
  const std::unique_lock lock(in_use_, std::chrono::milliseconds(500));
  close_within(kClosingSeconds, nccl().abort, handle_, device_);
}

void Network::check() const {
  if (!given_up_) return;
  fail<Timeout>("nccl", "an exchange with rank {} did not end within {} s{}",
                fmt::join(peers_, " and rank "), timeout_,
                last_status_ == 0 ? "" : fmt::format(" ({})", nccl().describe(last_status_)));
}

}  // namespace sparsetile::moe
