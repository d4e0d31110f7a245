// Groups and their ranks. Python knows each rank by a number, and releases it.

#include "sparsetile/moe.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/errors.h"
#include "queue.h"
#include "registry.h"
#include "sparsetile/moe_mpi.h"

namespace sparsetile::python {
namespace {

struct Member {
  explicit Member(moe::Rank made) : rank(std::move(made)) {}

  moe::Rank rank;
  std::mutex in_call;
  /// Python's number for the last call that reached the library.
  std::int64_t ticket = 0;
};

using Members = Registry<std::shared_ptr<Member>>;

std::shared_ptr<Member> next_member(Arguments& arguments) {
  auto member = Members::find(arguments.integer("the rank"));
  if (!member) arguments.check().fail("the rank is closed, expected a member of a group");
  return *member;
}

std::int64_t keep_member(moe::Rank rank) {
  return Members::keep(std::make_shared<Member>(std::move(rank)));
}

int narrowed(const Arguments& arguments, std::string_view name, std::int64_t value) {
  if (!std::in_range<int>(value)) {
    arguments.check().fail("{} holds {}, expected at most 32 bits", name, value);
  }
  return static_cast<int>(value);
}

std::vector<int> next_ints(Arguments& arguments, std::string_view name) {
  std::vector<int> values;
  for (const std::int64_t value : next_list<const std::int64_t>(arguments)) {
    values.push_back(narrowed(arguments, name, value));
  }
  return values;
}

/// Without `like`, the group is bfloat16 on the GPU.
moe::GroupOptions next_group_options(Arguments& arguments, const std::optional<Tensor>& like) {
  moe::GroupOptions options;
  options.dtype = like ? like->dtype : DType::kBFloat16;
  options.device = like ? like->device : Device{DeviceType::kCuda, 0};
  for (std::int64_t* size : {&options.experts, &options.hidden, &options.top_k, &options.max_tokens,
                             &options.align, &options.tag_words}) {
    *size = arguments.integer("a size");
  }
  for (auto* size : {&options.capacity, &options.rows_per_expert, &options.ring_tokens}) {
    *size = maybe_integer(arguments, "a size");
  }
  if (const auto sms = maybe_integer(arguments, "max_sms")) {
    options.max_sms = narrowed(arguments, "max_sms", *sms);
  }
  options.timeout = arguments.real("timeout");
  options.exact = arguments.boolean("exact");
  options.fp8_only = arguments.boolean("fp8_only");
  options.nodes = next_ints(arguments, "nodes");
  options.placement = next_ints(arguments, "placement");
  return options;
}

TVMFFIAny call_group_bytes(Arguments& arguments) {
  const Queue unused(arguments);
  const auto options = next_group_options(arguments, arguments.optional_tensor({"like"}));
  const int ranks = narrowed(arguments, "n", arguments.integer("n"));
  const moe::GroupBytes bytes = moe::group_bytes(ranks, options);
  std::ranges::copy(std::array{bytes.buffers, bytes.results},
                    next_list<std::int64_t>(arguments).begin());
  return from_integer(0);
}

TVMFFIAny call_local_group(Arguments& arguments) {
  const Queue unused(arguments);
  const auto options = next_group_options(arguments, arguments.tensor({"like"}));
  const int ranks = narrowed(arguments, "n", arguments.integer("n"));
  const std::vector<int> cards = next_ints(arguments, "like");
  auto number = next_list<std::int64_t>(arguments).begin();
  for (moe::Rank& rank : moe::local_group(ranks, options, cards)) {
    *number++ = keep_member(std::move(rank));
  }
  return from_integer(0);
}

/// A launcher's functions in Python. Each gives null, or says which rank failed it.
using GatherFunction = const char* (*)(const void* mine, void* all, std::size_t bytes);
using ExchangeFunction = const char* (*)(const moe::Message* sends, std::size_t send_count,
                                         const moe::Message* receives, std::size_t receive_count);

moe::Communicator next_communicator(Arguments& arguments) {
  if (const auto handle = maybe_integer(arguments, "the communicator")) {
    return moe::mpi_communicator(static_cast<int>(*handle), arguments.real("timeout"));
  }
  moe::Communicator communicator{.rank = static_cast<int>(arguments.integer("the rank")),
                                 .ranks = static_cast<int>(arguments.integer("the ranks"))};
  const auto gather = reinterpret_cast<GatherFunction>(arguments.integer("a function"));
  const auto exchange = reinterpret_cast<ExchangeFunction>(arguments.integer("a function"));
  communicator.all_gather = [gather](std::span<const std::byte> mine, std::span<std::byte> all) {
    const char* const trouble = gather(mine.data(), all.data(), mine.size());
    if (trouble != nullptr) fail<Timeout>("join", "{}", trouble);
  };
  communicator.exchange = [exchange](std::span<const moe::Message> sends,
                                     std::span<const moe::Message> receives, double /*timeout*/) {
    const char* const trouble =
        exchange(sends.data(), sends.size(), receives.data(), receives.size());
    if (trouble != nullptr) fail<Timeout>("gloo", "{}", trouble);
  };
  return communicator;
}

TVMFFIAny call_join(Arguments& arguments) {
  const Queue unused(arguments);
  const auto options = next_group_options(arguments, arguments.tensor({"like"}));
  const auto number_and_began = next_list<std::int64_t>(arguments);
  number_and_began[1] = 1;
  number_and_began[0] = keep_member(moe::join(next_communicator(arguments), options));
  return from_integer(0);
}

/// Joins with options that cannot be right, so that the other ranks fail too.
TVMFFIAny call_refuse_to_join(Arguments& arguments) {
  moe::join(next_communicator(arguments), {});
  return {};
}

TVMFFIAny call_describe_rank(Arguments& arguments) {
  const auto member = next_member(arguments);
  const moe::Rank& rank = member->rank;
  return from_text(fmt::format("[{}, {}, {}, [{}], [{}]]", rank.index(), rank.capacity(),
                               rank.route_words(), fmt::join(rank.local_experts(), ","),
                               fmt::join(rank.options().nodes, ",")));
}

TVMFFIAny call_release_rank(Arguments& arguments) {
  Members::take(arguments.integer("the rank"));
  return {};
}

/// Calls `body(member, context)` for the rank that the next argument names.
template <class Body>
TVMFFIAny with_member(Arguments& arguments, Queue& queue, const Body& body) {
  const auto member = next_member(arguments);
  const std::scoped_lock lock(member->in_call);
  return queue.run([&](const Context& context) { body(*member, context); });
}

/// For a call that all ranks make. Its last tensor only keeps a compiled graph's calls in order.
template <class Body>
TVMFFIAny take_part(Arguments& arguments, Queue& queue, const Body& body) {
  arguments.optional_tensor({"the order"});
  return with_member(arguments, queue, [&](Member& member, const Context& context) {
    member.ticket = arguments.integer("the ticket");
    body(member.rank, context);
  });
}

TVMFFIAny call_dispatch(Arguments& arguments) {
  Queue queue(arguments);
  const moe::Tokens tokens{arguments.tensor({"x"}), arguments.tensor({"expert_ids"}),
                           arguments.tensor({"weights"}), arguments.optional_tensor({"x's scales"}),
                           arguments.optional_tensor({"tags"})};
  const moe::Dispatched got{arguments.tensor({"rows"}),
                            arguments.tensor({"expert_starts"}),
                            arguments.tensor({"expert_ends"}),
                            arguments.tensor({"routes"}),
                            arguments.optional_tensor({"the rows' scales"}),
                            arguments.optional_tensor({"the rows' tags"})};
  return take_part(arguments, queue, [&](moe::Rank& rank, const Context& context) {
    rank.dispatch(tokens, got, context);
  });
}

TVMFFIAny call_route(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor expert_ids = arguments.tensor({"expert_ids"});
  const Tensor weights = arguments.tensor({"weights"});
  const Tensor routes = arguments.tensor({"routes"});
  return take_part(arguments, queue, [&](moe::Rank& rank, const Context& context) {
    rank.route(expert_ids, weights, routes, context);
  });
}

TVMFFIAny call_combine(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor expert_rows = arguments.tensor({"expert_rows"});
  const Tensor routes = arguments.tensor({"routes"});
  const Tensor out = arguments.tensor({"out"});
  return take_part(arguments, queue, [&](moe::Rank& rank, const Context& context) {
    rank.combine(expert_rows, routes, out, context);
  });
}

/// Takes the place of the call with this ticket, unless that reached the library.
TVMFFIAny call_refuse(Arguments& arguments) {
  using Call = moe::Rank::Call;
  Queue queue(arguments);
  arguments.tensor({"like"});
  const std::optional<Tensor> routes = arguments.optional_tensor({"routes"});
  return with_member(arguments, queue, [&](Member& member, const Context& context) {
    const std::int64_t ticket = arguments.integer("the ticket");
    if (std::exchange(member.ticket, ticket) == ticket) return;
    const std::string_view name = arguments.text("the call");
    const Call outward = name == "route" ? Call::kRoute : Call::kDispatch;
    member.rank.refuse(name == "combine" ? Call::kCombine : outward, routes, context);
  });
}

TVMFFIAny call_check(Arguments& arguments) {
  Queue queue(arguments);
  arguments.tensor({"like"});
  return with_member(arguments, queue,
                     [](Member& member, const Context& context) { member.rank.check(context); });
}

TVMFFIAny call_traffic(Arguments& arguments) {
  Queue queue(arguments);
  arguments.tensor({"like"});
  return with_member(arguments, queue, [&](Member& member, const Context& context) {
    const moe::Traffic sent = member.rank.traffic(context);
    std::ranges::copy(std::array{sent.dispatch_payload_bytes, sent.combine_payload_bytes,
                                 sent.dispatch_wire_bytes, sent.combine_wire_bytes},
                      next_list<std::int64_t>(arguments).begin());
  });
}

}  // namespace

SPARSETILE_EXPORT_TO_PYTHON(group_bytes, call_group_bytes)
SPARSETILE_EXPORT_TO_PYTHON(local_group, call_local_group)
SPARSETILE_EXPORT_TO_PYTHON(join, call_join)
SPARSETILE_EXPORT_TO_PYTHON(refuse_to_join, call_refuse_to_join)
SPARSETILE_EXPORT_TO_PYTHON(describe_rank, call_describe_rank)
SPARSETILE_EXPORT_TO_PYTHON(release_rank, call_release_rank)
SPARSETILE_EXPORT_TO_PYTHON(dispatch, call_dispatch)
SPARSETILE_EXPORT_TO_PYTHON(route, call_route)
SPARSETILE_EXPORT_TO_PYTHON(combine, call_combine)
SPARSETILE_EXPORT_TO_PYTHON(refuse, call_refuse)
SPARSETILE_EXPORT_TO_PYTHON(check, call_check)
SPARSETILE_EXPORT_TO_PYTHON(traffic, call_traffic)

}  // namespace sparsetile::python
