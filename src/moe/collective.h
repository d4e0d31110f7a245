#pragma once

// Steps that all processes take together while they make a group.

#include <algorithm>
#include <exception>
#include <vector>

#include "core/errors.h"
#include "sparsetile/moe.h"

namespace sparsetile::moe {

/// What a step may take once every rank has come. Compiling kernels and starting NCCL take seconds,
/// however short the group's time-out is.
inline constexpr double kLeastSetUpSeconds = 60;

template <class T>
std::vector<T> gather(const Communicator& communicator, const T& mine) {
  std::vector<T> all(communicator.ranks);
  communicator.all_gather(std::as_bytes(std::span(&mine, 1)),
                          std::as_writable_bytes(std::span(all)));
  return all;
}

/// Runs `step` on every rank, and throws on all if it failed on any: its own error there, and an
/// `ErrorType` on the others.
template <class ErrorType = InvalidArgument, class Step>
void together(const Communicator& communicator, const Step& step) {
  std::exception_ptr error;
  try {
    step();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  const std::vector<int> failed = gather(communicator, error ? 1 : 0);
  if (error) std::rethrow_exception(error);
  if (const auto first = std::ranges::find(failed, 1); first != failed.end()) {
    fail<ErrorType>("join", "rank {} could not join; its own error says why",
                    first - failed.begin());
  }
}

}  // namespace sparsetile::moe
