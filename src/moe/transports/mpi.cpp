// A Communicator over MPI. Every call is non-blocking, so that every wait has a deadline.

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <set>
#include <thread>

#include "moe/collective.h"
#include "moe/transports/mpi_library.h"
#include "sparsetile/moe_mpi.h"

namespace sparsetile::moe {
namespace {

/// The largest tag that every MPI has.
constexpr int kMpiTag = 32767;
/// MPI counts in ints.
constexpr std::size_t kMostMpiBytes = std::size_t{1} << 30;

/// Requests in flight. Those left at the end are cancelled, as far as MPI can.
class Requests {
 public:
  Requests() = default;
  Requests(const Requests&) = delete;
  Requests& operator=(const Requests&) = delete;

  ~Requests() {
    for (Request& request : pending_) {
      if (request.is_receive) mpi_.cancel.status(&request.handle);
      mpi_.forget.status(&request.handle);
    }
  }

  void start(const Message& message, bool is_receive, Mpi::Handle communicator) {
    for (std::size_t done = 0; done < message.bytes; done += kMostMpiBytes) {
      Request request{.peer = message.peer, .is_receive = is_receive};
      const int status =
          (is_receive ? mpi_.receive : mpi_.send)
              .status(static_cast<std::byte*>(message.data) + done,
                      static_cast<int>(std::min(kMostMpiBytes, message.bytes - done)),
                      mpi_.byte_type, message.peer, kMpiTag, communicator, &request.handle);
      mpi_.require(status, message.peer);
      pending_.push_back(request);
    }
  }

  /// Drops those that have ended, and tells whether all have.
  bool poll() {
    int failure = 0;
    int failed_peer = -1;
    std::erase_if(pending_, [&](Request request) {
      int ended = 0;
      Mpi::Status ignored{};
      const int status = mpi_.test.status(&request.handle, &ended, &ignored);
      if (status != 0) {
        failure = status;
        failed_peer = request.peer;
      }
      return status != 0 || ended != 0;
    });
    mpi_.require(failure, failed_peer);
    return pending_.empty();
  }

  /// Those that have not sent, or if all have, those that have not received.
  std::set<int> silent_peers() const {
    const bool any_receive = std::ranges::any_of(pending_, &Request::is_receive);
    std::set<int> peers;
    for (const Request& request : pending_) {
      if (request.is_receive == any_receive) peers.insert(request.peer);
    }
    return peers;
  }

 private:
  struct Request {
    Mpi::Handle handle = 0;
    int peer = 0;
    bool is_receive = false;
  };

  const Mpi& mpi_ = mpi();
  std::vector<Request> pending_;
};

/// MPI moves data only while it is called, so even a long wait keeps polling.
template <class Poll>
bool poll_for(double seconds, const Poll& poll) {
  constexpr double kEagerSeconds = 0.02;
  const auto start = std::chrono::steady_clock::now();
  while (!poll()) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (waited.count() >= seconds) return poll();
    if (waited.count() < kEagerSeconds) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  return true;
}

class MpiChannel {
 public:
  MpiChannel(Mpi::Handle parent, double timeout) : communicator_(parent), timeout_(timeout) {
    int between_groups = 0;
    mpi().require(mpi().is_between_groups.status(parent, &between_groups));
    if (between_groups != 0) {
      fail("mpi_communicator", "handle names an intercommunicator, expected one group");
    }
    mpi().require(mpi().rank.status(parent, &rank_));
    mpi().require(mpi().size.status(parent, &ranks_));
    // A collective could not tell who is missing.
    const std::byte greeting{};
    std::vector<std::byte> greetings(ranks_);
    all_gather({&greeting, 1}, greetings);
    timeout_ = std::max(timeout, kLeastSetUpSeconds);
    communicator_ = duplicate(parent);
  }

  ~MpiChannel() {
    if (is_broken_ || !mpi().is_running()) return;
    // MPICH ends a process that frees a communicator on which a peer's message is waiting.
    int is_waiting = 0;
    Mpi::Status ignored{};
    mpi().probe.status(mpi().any_source, kMpiTag, communicator_, &is_waiting, &ignored);
    if (is_waiting == 0) mpi().free.status(&communicator_);
  }

  MpiChannel(const MpiChannel&) = delete;
  MpiChannel& operator=(const MpiChannel&) = delete;

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, double timeout) {
    if (!mpi().is_running())
      fail("mpi", "MPI has been finalized, expected it to outlast the group");
    if (is_broken_) fail<Timeout>("mpi", "an earlier exchange on this communicator failed");
    is_broken_ = true;
    Requests requests;
    for (const Message& message : receives) requests.start(message, true, communicator_);
    for (const Message& message : sends) requests.start(message, false, communicator_);
    if (!poll_for(timeout, [&] { return requests.poll(); })) {
      fail<Timeout>("mpi", "rank {} did not answer within {} s",
                    fmt::join(requests.silent_peers(), " and rank "), timeout);
    }
    is_broken_ = false;
  }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    // After a failure, MPI may use this memory at any time, so it is freed only on success.
    auto* const parts = new std::byte[all.size()];
    std::byte* const own = parts + rank_ * mine.size();
    std::ranges::copy(mine, own);
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      sends.push_back({peer, own, mine.size()});
      receives.push_back({peer, parts + peer * mine.size(), mine.size()});
    }
    exchange(sends, receives, timeout_);
    std::copy_n(parts, all.size(), all.begin());
    delete[] parts;
  }

 private:
  Mpi::Handle duplicate(Mpi::Handle parent) const {
    // MPI may write it late, as above.
    auto* const made = new Mpi::Handle();
    Mpi::Handle request = 0;
    mpi().require(mpi().duplicate.status(parent, made, &request));
    const auto has_ended = [&] {
      int ended = 0;
      Mpi::Status ignored{};
      mpi().require(mpi().test.status(&request, &ended, &ignored));
      return ended != 0;
    };
    if (!poll_for(timeout_, has_ended)) {
      fail<Timeout>("mpi", "duplicating the communicator took over {} s", timeout_);
    }
    const Mpi::Handle communicator = *std::unique_ptr<Mpi::Handle>(made);
    mpi().require(mpi().set_error_handler.status(communicator, mpi().errors_return));
    return communicator;
  }

  Mpi::Handle communicator_;
  double timeout_;
  int rank_ = 0;
  int ranks_ = 0;
  /// Messages of a failed exchange would be taken for those of the next.
  bool is_broken_ = false;
};

}  // namespace

Communicator mpi_communicator(int handle, double timeout) {
  if (!(timeout > 0))
    fail("mpi_communicator", "timeout is {}, expected a positive number", timeout);
  if (!mpi().is_running()) {
    fail("mpi_communicator",
         "MPI is not running, expected a call between MPI_Init and MPI_Finalize");
  }
  const auto channel = std::make_shared<MpiChannel>(mpi().communicator(handle), timeout);
  return {.rank = channel->rank(),
          .ranks = channel->ranks(),
          .all_gather = std::bind_front(&MpiChannel::all_gather, channel),
          .exchange = std::bind_front(&MpiChannel::exchange, channel)};
}

}  // namespace sparsetile::moe
