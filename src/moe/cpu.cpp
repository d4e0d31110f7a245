// Dispatch and combine on the CPU, by messages alone. A call opens with a greeting between all
// ranks, so each knows at once what is wrong, or who is missing. cpu_paths.h has the rest of the
// way.

#include <algorithm>
#include <cstring>
#include <exception>
#include <tuple>

#include "core/errors.h"
#include "core/half.h"
#include "core/tensor.h"
#include "moe/cpu_paths.h"
#include "moe/cpu_rows.h"
#include "moe/engine.h"
#include "moe/reduce_cpu.h"

namespace sparsetile::moe {
namespace {

struct Greeting {
  Fault fault{};
  i64 in_combine = 0;
  /// What must be the same on every rank: the cargo, or the number of the dispatch to combine.
  i64 subject = 0;
  i64 tokens = 0;
};

/// All that messages point to. It is the engine's own, so that it can outlive a failed exchange.
struct MessageMemory {
  std::vector<Greeting> greetings;
  // Not vectors, which would touch every page.
  std::unique_ptr<i32[]> table;
  std::unique_ptr<std::byte[]> rows;
};

/// Rows at a fixed distance.
struct RowArray {
  std::byte* start = nullptr;
  i64 stride = 0;
  i64 step = 1;

  static RowArray of(const Tensor& matrix) {
    return {static_cast<std::byte*>(matrix.data), matrix.strides[0] * size_of(matrix.dtype),
            matrix.strides[1]};
  }
  std::byte* operator[](i64 row) const { return start + row * stride; }
  RowArray from(i64 row) const { return {(*this)[row], stride, step}; }
};

/// A rank's memory: one round's rows of its own tokens, and at each end of the two hops.
struct RoundBuffers {
  RowArray own, to_forwarders, from_sources, to_experts, from_forwarders;
  i64 rows = 0;

  RoundBuffers(const Group& group, int rank, std::byte* memory, i64 stride) {
    const auto take = [&](i64 copies) {
      const RowArray array{memory == nullptr ? nullptr : memory + rows * stride, stride};
      rows += copies * group.round_tokens();
      return array;
    };
    const i64 top_k = group.options().top_k;
    const i64 lanes = std::ssize(group.lanes(rank));
    own = take(1);
    to_forwarders = take(std::min<i64>(top_k, group.nodes()));
    from_sources = take(lanes);
    to_experts = take(lanes * std::min<i64>(top_k, std::ssize(group.members(group.node_of(rank)))));
    from_forwarders = take(group.ranks());
  }
};

i64 row_memory_bytes(const Group& group, int rank) {
  const i64 stride = std::max(group.dispatch_stride(), group.sum_row().stride());
  return RoundBuffers(group, rank, nullptr, stride).rows * stride;
}

/// Sums each row's `top_k` terms, of which those with row -1 are absent.
struct TermSums {
  std::vector<Choice> terms;
  int top_k;
  RowArray sources;
  RowArray targets;

  Target target(i64 row) const { return {targets[row], targets.step}; }
  Source source(i64 row, int k) const {
    const Choice& term = terms[row * top_k + k];
    return term.row < 0 ? Source{} : Source{sources[term.row], term.weight, sources.step};
  }
};

void copy_parents(const HopEnd& end, const RowArray& parents, const RowArray& copies) {
  for (i64 i = 0; i < std::ssize(end.rows); ++i) {
    std::memcpy(copies[i], parents[end.rows[i].parent], copies.stride);
  }
}

void store_bounds(const std::vector<u32>& bounds, const Tensor& result) {
  for (i64 i = 0; i < std::ssize(bounds); ++i) {
    static_cast<i32*>(result.data)[i * result.strides[0]] = static_cast<i32>(bounds[i]);
  }
}

class CpuEngine : public Engine {
 public:
  CpuEngine(Group group, int rank, std::unique_ptr<Transport> transport, int sharers)
      : Engine(std::move(group), rank, std::move(transport)),
        sharers_(sharers),
        top_k_(static_cast<int>(group_.options().top_k)),
        memory_(new MessageMemory{
            std::vector<Greeting>(group_.ranks()),
            std::make_unique_for_overwrite<i32[]>(ChoiceTable::words(group_)),
            std::make_unique_for_overwrite<std::byte[]>(row_memory_bytes(group_, rank))}) {}
  CpuEngine(const CpuEngine&) = delete;
  CpuEngine& operator=(const CpuEngine&) = delete;

  ~CpuEngine() override {
    if (failure_ && transport_->lingers()) std::ignore = memory_.release();
  }

  i64 route_words() const override { return ChoiceTable::words(group_); }

  void dispatch(const DispatchCall& call, void* /*stream*/) override {
    begin(false);
    ++dispatches_;
    const std::vector<i64> counts =
        greet({call.refusal, 0, static_cast<i64>(call.cargo), call.token_count()}, !call.refusal);
    if (call.refusal) return;
    ChoiceTable table(group_, memory_->table.get());
    table.set_token_counts(counts);
    share_choices(call.tokens, table);
    const i32 rows = shelve(call, table);
    table.seal(signature_, dispatches_, rows);
    std::copy_n(memory_->table.get(), table.used_words(), static_cast<i32*>(call.got.routes.data));
    if (call.cargo == Cargo::kNothing) return;
    for (int round = 0; round < rounds_for(counts); ++round) move_tokens(call, table, round);
  }

  void combine(const CombineCall& call, void* /*stream*/) override {
    begin(true);
    const ChoiceTable table(group_, const_cast<i32*>(call.routes));
    Greeting mine{call.refusal, 1};
    if (!call.refusal) {
      if (table.is_sealed(signature_) && table.tokens(rank_) == call.out.shape[0] &&
          table.rows() <= call.expert_rows.shape[0]) {
        mine.subject = table.serial();
        mine.tokens = table.tokens(rank_);
      } else {
        mine.fault = Fault::of(Trouble::kWrongRoutes, true, rank_);
      }
    }
    const std::vector<i64> counts = greet(mine, !call.refusal);
    if (call.refusal) return;
    for (int round = 0; round < rounds_for(counts); ++round) move_sums(call, table, round);
  }

  void check(void* /*stream*/) override {
    if (failure_) std::rethrow_exception(failure_);
  }

  Traffic traffic(void* /*stream*/) override { return traffic_; }

 private:
  void begin(bool in_combine) {
    check(nullptr);
    in_combine_ = in_combine;
  }

  int rounds_for(const std::vector<i64>& counts) const {
    return ceil_div(static_cast<int>(std::ranges::max(counts)), group_.round_tokens());
  }

  /// Takes empty messages too, and one to this rank itself.
  void exchange(std::vector<Message> sends, std::vector<Message> receives) {
    const auto own = std::ranges::find(sends, rank_, &Message::peer);
    if (own != sends.end() && own->bytes > 0) {
      std::memcpy(std::ranges::find(receives, rank_, &Message::peer)->data, own->data, own->bytes);
    }
    const auto is_idle = [&](const Message& one) { return one.peer == rank_ || one.bytes == 0; };
    std::erase_if(sends, is_idle);
    std::erase_if(receives, is_idle);
    try {
      exchange_in_call(sends, receives);
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
    for (const Message& send : sends) {
      if (group_.node_of(send.peer) == node_) continue;
      (in_combine_ ? traffic_.combine_wire_bytes : traffic_.dispatch_wire_bytes) +=
          static_cast<i64>(send.bytes);
    }
  }

  void exchange_in_call(std::span<const Message> sends, std::span<const Message> receives) {
    try {
      transport_->exchange(sends, receives, nullptr);
    } catch (const Timeout& error) {
      fail<Timeout>(in_combine_ ? "combine" : "dispatch", "{}", error.what());
    }
  }

  /// Gives every rank's token count. With `raises`, throws unless all are ready for the same call.
  std::vector<i64> greet(const Greeting& mine, bool raises) {
    std::vector<Greeting>& all = memory_->greetings;
    all[rank_] = mine;
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int peer = 0; peer < group_.ranks(); ++peer) {
      if (peer == rank_) continue;
      sends.push_back({peer, &all[rank_], sizeof mine});
      receives.push_back({peer, &all[peer], sizeof mine});
    }
    exchange(std::move(sends), std::move(receives));
    // Ranks that were out of order count their dispatches alike again from here.
    if (in_combine_ && std::ranges::count(all, 0, &Greeting::in_combine) > 0) ++dispatches_;
    if (!raises) return {};
    for (const Greeting& other : all) {
      if (other.fault) group_.raise(other.fault);
    }
    std::vector<i64> counts;
    for (int peer = 0; peer < group_.ranks(); ++peer) {
      const Greeting& other = all[peer];
      if (other.in_combine != mine.in_combine) {
        group_.raise(Fault::of(Trouble::kOutOfOrder, in_combine_, peer));
      }
      if (other.subject != mine.subject) {
        group_.raise(Fault::of(in_combine_ ? Trouble::kOtherDispatch : Trouble::kOtherCargo,
                               in_combine_, peer, other.subject));
      }
      counts.push_back(other.tokens);
    }
    return counts;
  }

  /// Choices take the two hops that rows do.
  void share_choices(const Tokens& tokens, const ChoiceTable& table) {
    for (int token = 0; token < table.tokens(rank_); ++token) {
      for (int k = 0; k < top_k_; ++k) {
        const Tensor& weights = tokens.weights;
        table.choices(rank_, token)[k] = {
            group_.seat_of(integer_at(tokens.expert_ids, token, k)),
            load_float(weights.data, weights.dtype,
                       token * weights.strides[0] + k * weights.strides[1])};
      }
    }
    const auto message = [&](int peer, int source) {
      const std::span<Choice> choices = table.choices(source, 0, table.tokens(source));
      return Message{peer, choices.data(), peer == rank_ ? 0 : choices.size_bytes()};
    };
    std::vector<Message> sends;
    std::vector<Message> receives;
    sends.reserve(group_.nodes());
    for (int node = 0; node < group_.nodes(); ++node) {
      sends.push_back(message(group_.forwarder(rank_, node), rank_));
    }
    for (const int source : group_.lanes(rank_)) receives.push_back(message(source, source));
    exchange(std::exchange(sends, {}), std::exchange(receives, {}));
    for (const int peer : group_.members(node_)) {
      for (const int source : group_.lanes(rank_)) sends.push_back(message(peer, source));
      for (const int source : group_.lanes(peer)) receives.push_back(message(peer, source));
    }
    exchange(std::move(sends), std::move(receives));
  }

  template <class Visit>
  void for_own_choices(const ChoiceTable& table, const Visit& visit) const {
    for (int source = 0; source < group_.ranks(); ++source) {
      for (Choice& choice : table.choices(source, 0, table.tokens(source))) {
        if (choice.seat.home() == group_.home_of(rank_)) visit(choice);
      }
    }
  }

  /// Gives each choice of a local expert its row, and returns the end of the last.
  i32 shelve(const DispatchCall& call, const ChoiceTable& table) {
    const Shelves shelves = group_.shelves();
    std::vector<u32> counts(group_.experts_of(rank_).size());
    for_own_choices(table, [&](const Choice& choice) { ++counts[choice.seat.expert()]; });
    std::vector<u32> starts;
    starts.reserve(counts.size());
    u32 start = 0;
    u32 need = 0;
    for (const u32 count : counts) {
      starts.push_back(start);
      need = std::max(need, shelves.need(start, count));
      start += shelves.span(count);
    }
    if (group_.can_overflow()) {
      greet({need > shelves.limit() ? Fault::of(Trouble::kOverflow, false, rank_, need) : Fault{}},
            true);
    }
    std::vector<u32> ends = starts;
    i32 rows = 0;
    for_own_choices(table, [&](Choice& choice) {
      choice.row = static_cast<i32>(ends[choice.seat.expert()]++);
      rows = std::max(rows, choice.row + 1);
    });
    if (call.cargo == Cargo::kNothing) return rows;
    store_bounds(starts, call.got.expert_starts);
    store_bounds(ends, call.got.expert_ends);
    return rows;
  }

  void hop(const HopEnd& from, const RowArray& sent, const HopEnd& to, const RowArray& received,
           const WireRow& format) {
    const auto messages = [](const HopEnd& end, const RowArray& rows) {
      std::vector<Message> list;
      list.reserve(end.runs.size());
      for (const HopEnd::Run& run : end.runs) {
        list.push_back(
            {run.peer, rows[run.first], static_cast<std::size_t>(run.count * rows.stride)});
      }
      return list;
    };
    exchange(messages(from, sent), messages(to, received));
    for (const HopEnd::Run& run : from.runs) {
      if (group_.node_of(run.peer) == node_) continue;
      (in_combine_ ? traffic_.combine_payload_bytes : traffic_.dispatch_payload_bytes) +=
          i64{run.count} * format.payload_bytes();
    }
  }

  void move_tokens(const DispatchCall& call, const ChoiceTable& table, int round) {
    const WireRow format = group_.wire_row(call.cargo);
    const RoundBuffers at(group_, rank_, memory_->rows.get(), format.stride());
    const Paths paths = find_paths(group_, rank_, table, round);
    for (int i = 0; i < paths.tokens; ++i)
      pack_token(call, format, paths.first_token + i, at.own[i]);
    copy_parents(paths.to_forwarders, at.own, at.to_forwarders);
    hop(paths.to_forwarders, at.to_forwarders, paths.from_sources, at.from_sources, format);
    copy_parents(paths.to_experts, at.from_sources, at.to_experts);
    hop(paths.to_experts, at.to_experts, paths.from_forwarders, at.from_forwarders, format);
    for (i64 i = 0; i < std::ssize(paths.from_forwarders.rows); ++i) {
      const HopEnd::Row& row = paths.from_forwarders.rows[i];
      for (const Choice& choice : table.choices(row.source, row.token)) {
        if (choice.row >= 0) unpack_token(at.from_forwarders[i], format, call.got, choice.row);
      }
    }
  }

  void reduce(const TermSums& sums) const {
    const GroupOptions& options = group_.options();
    reduce_on_cpu(sums, {std::ssize(sums.terms) / top_k_, options.hidden, top_k_}, options.dtype,
                  std::max(1, cpu::thread_count() / sharers_));
  }

  /// Makes each of `count` parents the sum of its copies.
  void sum_copies(const HopEnd& end, const RowArray& copies, i64 count, const RowArray& parents) {
    TermSums sums{std::vector<Choice>(count * top_k_), top_k_, copies, parents};
    std::vector<int> filled(count);
    for (i32 i = 0; i < std::ssize(end.rows); ++i) {
      const i64 parent = end.rows[i].parent;
      sums.terms[parent * top_k_ + filled[parent]++] = {{}, 1, i};
    }
    reduce(sums);
  }

  void move_sums(const CombineCall& call, const ChoiceTable& table, int round) {
    const WireRow format = group_.sum_row();
    const RoundBuffers at(group_, rank_, memory_->rows.get(), format.stride());
    const Paths paths = find_paths(group_, rank_, table, round);
    TermSums sums{{}, top_k_, RowArray::of(call.expert_rows), at.from_forwarders};
    for (const HopEnd::Row& row : paths.from_forwarders.rows) {
      const std::span<Choice> choices = table.choices(row.source, row.token);
      sums.terms.insert(sums.terms.end(), choices.begin(), choices.end());
    }
    reduce(sums);
    hop(paths.from_forwarders, at.from_forwarders, paths.to_experts, at.to_experts, format);
    sum_copies(paths.to_experts, at.to_experts, std::ssize(paths.from_sources.rows),
               at.from_sources);
    hop(paths.from_sources, at.from_sources, paths.to_forwarders, at.to_forwarders, format);
    if (paths.tokens == 0) return;
    sum_copies(paths.to_forwarders, at.to_forwarders, paths.tokens,
               RowArray::of(call.out).from(paths.first_token));
  }

  const int sharers_;
  const int top_k_;
  std::unique_ptr<MessageMemory> memory_;
  bool in_combine_ = false;
  u32 dispatches_ = 0;
  Traffic traffic_;
  std::exception_ptr failure_;
};

}  // namespace

Footprint cpu_footprint(const Group& group, int rank) {
  const i64 words = ChoiceTable::words(group);
  return {row_memory_bytes(group, rank) + 4 * words, words};
}

std::unique_ptr<Engine> make_cpu_engine(Group group, int rank, std::unique_ptr<Transport> transport,
                                        int sharers) {
  return std::make_unique<CpuEngine>(std::move(group), rank, std::move(transport), sharers);
}

}  // namespace sparsetile::moe
