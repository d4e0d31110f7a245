#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "core/errors.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

/// A tensor under the name that messages give it. `tensor` is null for an option left out.
struct Argument {
  std::string_view name;
  const Tensor* tensor = nullptr;
  /// Its place, when it is a member of an element of a list: "parts[2].out".
  std::string_view list{};
  std::size_t position = 0;

  const Tensor* operator->() const { return tensor; }
};

std::string to_string(const Argument& argument);

/// The checks that operations share. Each throws InvalidArgument, and costs no allocation when it
/// passes. `view` comes first for every tensor: the others rely on it.
class Checks {
 public:
  explicit constexpr Checks(std::string_view operation) : operation_(operation) {}

  template <class ErrorType = InvalidArgument, class... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> text, Args&&... args) const {
    sparsetile::fail<ErrorType>(operation_, text, std::forward<Args>(args)...);
  }

  /// The description makes sense, and lies on the device of `first`. Does not look at `data`.
  void view(const Argument& argument, const Argument& first) const;

  void floating(const Argument& argument) const;
  void integer(const Argument& argument) const;
  void dtype(const Argument& argument, DType expected) const;
  void shape(const Argument& argument, const Dims& expected) const;

  /// `data` is aligned for its type, and null only if there are no elements.
  void data(const Argument& argument) const;

  /// As `data`, and no two elements are known to lie in one place.
  void writable(const Argument& result) const;

  /// The two are not known to share memory.
  void apart(const Argument& result, const Argument& other) const;

  /// `data` for the inputs, `writable` for the results, and `apart` for a result and any other.
  void memory(std::span<const Argument> inputs, std::span<const Argument> results) const;

  void workspace(const Context& context, std::size_t needed_bytes) const;

 private:
  std::string_view operation_;
};

/// Whether SPARSETILE_CHECK asks calls to synchronise and to refuse values out of range.
bool checks_values();

}  // namespace sparsetile
