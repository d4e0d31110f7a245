// Making groups, of threads or of processes.

#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>

#include "core/errors.h"
#include "moe/collective.h"
#include "moe/engine.h"

namespace sparsetile::moe {
namespace {

Rank make_rank(Group group, int rank, std::unique_ptr<Transport> transport, int sharers) {
  const auto make = group.on_gpu() ? make_gpu_engine : make_cpu_engine;
  return Rank(make(std::move(group), rank, std::move(transport), sharers));
}

/// The launcher's own messages, between processes on the CPU.
class LauncherTransport : public Transport {
 public:
  LauncherTransport(Communicator communicator, double timeout)
      : communicator_(std::move(communicator)), timeout_(timeout) {}

  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                void* /*stream*/) override {
    if (!sends.empty() || !receives.empty()) communicator_.exchange(sends, receives, timeout_);
  }

  bool lingers() const override { return true; }

 private:
  Communicator communicator_;
  double timeout_;
};

/// Numbers the hosts in the order of their first ranks.
std::vector<int> nodes_by_host(const Communicator& communicator) {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const auto names = gather(communicator, name);
  std::vector<int> nodes(names.size());
  std::ranges::transform(names, nodes.begin(), [&](const auto& host) {
    return static_cast<int>(std::ranges::find(names, host) - names.begin());
  });
  return nodes;
}

void require_agreement(const Communicator& communicator, const GroupOptions& options) {
  const auto hash = [](const std::vector<int>& list) {
    return static_cast<i64>(XXH3_64bits(list.data(), list.size() * sizeof(int)));
  };
  struct Term {
    std::string_view name;
    i64 value;
    bool is_number = true;
  };
  const std::array<Term, 15> terms{{
      {"experts", options.experts},
      {"hidden", options.hidden},
      {"top_k", options.top_k},
      {"max_tokens", options.max_tokens},
      {"type", static_cast<i64>(options.dtype), false},
      {"kind of device", static_cast<i64>(options.device.type), false},
      {"nodes", hash(options.nodes), false},
      {"placement", hash(options.placement), false},
      {"align", options.align},
      {"rows_per_expert", options.rows_per_expert.value_or(0)},
      {"capacity", options.capacity.value_or(0)},
      {"ring_tokens", options.ring_tokens.value_or(0)},
      {"exact", options.exact ? 1 : 0},
      {"fp8_only", options.fp8_only ? 1 : 0},
      {"tag_words", options.tag_words},
  }};
  std::array<i64, terms.size()> values{};
  std::ranges::transform(terms, values.begin(), &Term::value);
  const auto all = gather(communicator, values);
  for (std::size_t i = 0; i < terms.size(); ++i) {
    for (int rank = 1; rank < communicator.ranks; ++rank) {
      if (all[rank][i] == all[0][i]) continue;
      if (!terms[i].is_number) {
        fail("join", "ranks 0 and {} differ in {}, expected the same on every rank", rank,
             terms[i].name);
      }
      fail("join", "{} is {} on rank {}, expected {} as on rank 0", terms[i].name, all[rank][i],
           rank, all[0][i]);
    }
  }
}

i64 result_bytes(const Group& group, int rank, i64 route_words) {
  const i64 row_bytes =
      std::max(group.wire_row(Cargo::kFp8).payload_bytes(),
               group.options().fp8_only ? 0 : group.wire_row(Cargo::kPlain).payload_bytes());
  return group.capacity(rank) * row_bytes +
         4 * (2 * std::ssize(group.experts_of(rank)) + route_words);
}

}  // namespace

std::vector<Rank> local_group(int ranks, const GroupOptions& options, std::span<const int> cards) {
  constexpr std::string_view kOperation = "local_group";
  const Group group(kOperation, ranks, options);
  if (!cards.empty() && (!group.on_gpu() || std::ssize(cards) != ranks)) {
    fail(kOperation, "cards has {} entries, expected one for each of {} ranks, on the GPU",
         cards.size(), ranks);
  }
  std::vector<GroupOptions> own(ranks, options);
  std::vector<Device> devices;
  std::vector<std::size_t> window_bytes;
  for (int rank = 0; rank < ranks; ++rank) {
    if (!cards.empty()) own[rank].device.index = cards[rank];
    devices.push_back(own[rank].device);
    if (!group.on_gpu()) continue;
    load_group_kernels(own[rank]);
    window_bytes.push_back(gpu_footprint(group, rank).buffer_bytes);
  }
  auto transports = thread_transports(devices, window_bytes, options.timeout);
  std::vector<Rank> members;
  members.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    members.push_back(make_rank(Group(kOperation, ranks, own[rank]), rank,
                                std::move(transports[rank]),
                                static_cast<int>(std::ranges::count(devices, devices[rank]))));
  }
  return members;
}

Rank join(const Communicator& communicator, const GroupOptions& options) {
  const int rank = communicator.rank;
  if (rank < 0 || rank >= communicator.ranks || !communicator.all_gather) {
    fail("join", "the communicator is rank {} of {}, expected a member with an all_gather", rank,
         communicator.ranks);
  }
  GroupOptions filled = options;
  const std::vector<int> hosts = nodes_by_host(communicator);
  if (filled.nodes.empty()) filled.nodes = hosts;
  std::optional<Group> group;
  together(communicator, [&] {
    group.emplace("join", communicator.ranks, filled);
    if (group->on_gpu()) {
      load_group_kernels(filled);
    } else if (!communicator.exchange) {
      fail("join", "the communicator has no exchange, expected one for a group on the CPU");
    }
  });
  require_agreement(communicator, group->options());

  std::unique_ptr<Transport> transport;
  if (group->on_gpu()) {
    transport = cuda_transport(communicator, *group, gpu_footprint(*group, rank).buffer_bytes);
  } else {
    transport = std::make_unique<LauncherTransport>(communicator, options.timeout);
  }
  // Processes have a card each, or take turns on one.
  const auto sharers = group->on_gpu() ? 1 : std::ranges::count(hosts, hosts[rank]);
  std::optional<Rank> member;
  together(communicator, [&] {
    member = make_rank(*group, rank, std::move(transport), static_cast<int>(sharers));
  });
  return std::move(*member);
}

GroupBytes group_bytes(int ranks, const GroupOptions& options) {
  const Group group("group_bytes", ranks, options);
  GroupBytes most;
  for (int rank = 0; rank < ranks; ++rank) {
    const Footprint own = (group.on_gpu() ? gpu_footprint : cpu_footprint)(group, rank);
    most.buffers = std::max<i64>(most.buffers, own.buffer_bytes);
    most.results = std::max<i64>(most.results, result_bytes(group, rank, own.route_words));
  }
  return most;
}

}  // namespace sparsetile::moe
