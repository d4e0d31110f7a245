#pragma once

#include <cstddef>
#include <optional>

#include "core/checks.h"
#include "sparsetile/tensor.h"

namespace sparsetile {

/// While it lives, a call on this thread whose context has too little workspace asks it for more.
/// That spares a caller the size query, which checks and plans the whole call once more.
class WorkspaceLender {
 public:
  WorkspaceLender(const WorkspaceLender&) = delete;
  WorkspaceLender& operator=(const WorkspaceLender&) = delete;

  /// Memory for `Context::workspace`, or null to make the call return having done nothing.
  virtual void* lend(std::size_t bytes) = 0;

 protected:
  WorkspaceLender();
  ~WorkspaceLender();

 private:
  WorkspaceLender* outer_;
};

/// `context` with at least `bytes` of workspace, or nothing if the thread's lender declines.
/// Without a lender, throws if `context` has too little.
std::optional<Context> with_workspace(const Checks& check, Context context, std::size_t bytes);

}  // namespace sparsetile
