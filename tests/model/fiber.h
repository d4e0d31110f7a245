#pragma once

#include <boost/context/detail/fcontext.hpp>
#include <boost/context/stack_context.hpp>
#include <cstddef>
#include <exception>
#include <functional>

namespace sparsetile::model {

/// A stack that AddressSanitizer knows of. It uses Boost's bare contexts because those can be
/// restarted or dropped without unwinding, and Boost annotates only its slow ucontext fibers.
class Fiber {
 public:
  Fiber();
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  /// Forgets any unfinished work. `body` must outlive the run.
  void start(const std::function<void()>& body);
  /// Runs the body until it suspends or ends, and passes on what it throws.
  void resume();
  void suspend();
  bool finished() const { return body_ == nullptr; }

 private:
  static void enter(boost::context::detail::transfer_t from);

  boost::context::stack_context stack_;
  boost::context::detail::fcontext_t other_side_ = nullptr;
  const void* caller_bottom_ = nullptr;
  std::size_t caller_bytes_ = 0;
  const std::function<void()>* body_ = nullptr;
  std::exception_ptr error_;
};

}  // namespace sparsetile::model
