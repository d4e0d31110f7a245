#include "fiber.h"

#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>

#include <boost/context/protected_fixedsize_stack.hpp>
#include <utility>

// Fake stacks would cost megabytes for each fiber.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "detect_stack_use_after_return=0";
}

namespace sparsetile::model {
namespace {

namespace context = boost::context::detail;

constexpr std::size_t kStackBytes = std::size_t{256} << 10;

char* bottom_of(const boost::context::stack_context& stack) {
  return static_cast<char*>(stack.sp) - stack.size;
}

}  // namespace

Fiber::Fiber() : stack_(boost::context::protected_fixedsize_stack(kStackBytes).allocate()) {}

Fiber::~Fiber() {
  __asan_unpoison_memory_region(bottom_of(stack_), stack_.size);
  boost::context::protected_fixedsize_stack(kStackBytes).deallocate(stack_);
}

void Fiber::start(const std::function<void()>& body) {
  if (!finished()) __asan_unpoison_memory_region(bottom_of(stack_), stack_.size);
  body_ = &body;
  other_side_ = context::make_fcontext(stack_.sp, stack_.size, enter);
}

void Fiber::resume() {
  __sanitizer_start_switch_fiber(nullptr, bottom_of(stack_), stack_.size);
  other_side_ = context::jump_fcontext(other_side_, this).fctx;
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Fiber::suspend() {
  __sanitizer_start_switch_fiber(nullptr, caller_bottom_, caller_bytes_);
  other_side_ = context::jump_fcontext(other_side_, nullptr).fctx;
  __sanitizer_finish_switch_fiber(nullptr, &caller_bottom_, &caller_bytes_);
}

void Fiber::enter(context::transfer_t from) {
  Fiber& fiber = *static_cast<Fiber*>(from.data);
  fiber.other_side_ = from.fctx;
  __sanitizer_finish_switch_fiber(nullptr, &fiber.caller_bottom_, &fiber.caller_bytes_);
  try {
    (*fiber.body_)();
  } catch (...) {
    fiber.error_ = std::current_exception();
  }
  fiber.body_ = nullptr;
  fiber.suspend();
}

}  // namespace sparsetile::model
