// What SPARSETILE_CHECK refuses. Values that the call does not refer to may hold anything.

#include "core/arithmetic.h"
#include "core/ragged.h"
#include "core/tensor.h"
#include "layout/host_view.h"
#include "mla/call.h"

namespace sparsetile::mla {
namespace {

/// An optional tensor of integers, readable on the host.
class HostIntegers {
 public:
  HostIntegers(const std::optional<Tensor>& tensor, void* stream) {
    if (tensor) view_.emplace(*tensor, stream);
  }

  explicit operator bool() const { return view_.has_value(); }
  const Tensor& tensor() const { return **view_; }

  template <class... Indices>
  std::int64_t operator()(Indices... indices) const {
    return integer_at(tensor(), indices...);
  }

 private:
  std::optional<layout::HostView> view_;
};

class SourceChecker {
 public:
  SourceChecker(const Call& call, const SourceArguments& names, const Source& source, void* stream)
      : call_(call),
        names_(names),
        source_(source),
        indices_(source.indices, stream),
        lengths_(source.lengths, stream),
        table_(source.block_table, stream),
        kv_lengths_(source.kv_lengths, stream) {}

  void check_sequence(std::int64_t sequence) const {
    if (!kv_lengths_) return;
    const std::int64_t length = kv_lengths_(sequence);
    if (length < 0 || length > source_.rows()) {
      call_.check().fail("kv_lengths holds {} for sequence {}, expected from 0 to {}", length,
                         sequence, source_.rows());
    }
    for (std::int64_t column = 0; column < ceil_div(length, source_.pages()->page_size); ++column) {
      check_page(sequence, column);
    }
  }

  void check_query(std::int64_t batch, std::int64_t query, std::int64_t sequence) const {
    if (!indices_) return;
    const auto describe_query = [&] {
      if (call_.flat()) return fmt::format("query {}", query);
      return fmt::format("query {} of sequence {}", query, batch);
    };
    const std::int64_t length = lengths_ ? lengths_(batch, query) : source_.picks();
    if (length < 0 || length > source_.picks()) {
      call_.check().fail("{} holds {} for {}, expected from 0 to {}", names_.lengths.name, length,
                         describe_query(), source_.picks());
    }
    for (std::int64_t group = 0; group < source_.groups(); ++group) {
      for (std::int64_t entry = 0; entry < length; ++entry) {
        const std::int64_t index = indices_(batch, query, group, entry);
        if (index < -1 || index >= source_.rows()) {
          call_.check().fail(
              "{} holds {} at entry {} for {}, group {}, expected -1 or one of {} {}",
              names_.indices.name, index, entry, describe_query(), group, source_.rows(),
              index_kind());
        }
        if (table_ && index >= 0) check_page(sequence, index / source_.pages()->page_size);
      }
    }
  }

 private:
  std::string_view index_kind() const {
    if (source_.tensor() != nullptr) return "rows";
    return table_ ? "positions" : "slots";
  }

  void check_page(std::int64_t sequence, std::int64_t column) const {
    const std::int64_t page = table_(sequence, column);
    if (page < -1 || page >= source_.pages()->pages) {
      call_.check().fail("{} holds {} at entry {} for sequence {}, expected -1 or one of {} pages",
                         names_.block_table.name, page, column, sequence, source_.pages()->pages);
    }
  }

  const Call& call_;
  const SourceArguments& names_;
  const Source& source_;
  HostIntegers indices_;
  HostIntegers lengths_;
  HostIntegers table_;
  HostIntegers kv_lengths_;
};

void check_source(const SourceChecker& checker, const Problem& problem,
                  const std::optional<RaggedRows>& ragged) {
  for (std::int64_t sequence = 0; sequence < problem.sequences(); ++sequence) {
    checker.check_sequence(sequence);
  }
  for (std::int64_t batch = 0; batch < problem.batch(); ++batch) {
    for (std::int64_t query = 0; query < problem.queries(); ++query) {
      if (!ragged) {
        checker.check_query(batch, query, batch);
      } else if (const std::optional<RowPlace> place = ragged->place(query)) {
        checker.check_query(batch, query, place->sequence);
      }
    }
  }
}

}  // namespace

void check_values(const Call& call, const Problem& problem, void* stream) {
  std::optional<RaggedRows> ragged;
  if (const HostIntegers starts(problem.q_starts, stream); starts) {
    check_starts_values(call.check(), {call.q_starts.name, &starts.tensor()}, problem.queries());
    ragged.emplace(starts.tensor(), problem.queries());
  }
  check_source(SourceChecker(call, call.source, problem.source, stream), problem, ragged);
  if (problem.extra) {
    check_source(SourceChecker(call, call.extra, *problem.extra, stream), problem, ragged);
  }
}

}  // namespace sparsetile::mla
