#include "core/workspace.h"

#include <utility>

namespace sparsetile {
namespace {

thread_local WorkspaceLender* current_lender = nullptr;

}  // namespace

WorkspaceLender::WorkspaceLender() : outer_(std::exchange(current_lender, this)) {}

WorkspaceLender::~WorkspaceLender() { current_lender = outer_; }

std::optional<Context> with_workspace(const Checks& check, Context context, std::size_t bytes) {
  if (bytes > context.workspace_bytes && current_lender != nullptr) {
    context.workspace = current_lender->lend(bytes);
    context.workspace_bytes = bytes;
    if (context.workspace == nullptr) return std::nullopt;
  }
  check.workspace(context, bytes);
  return context;
}

}  // namespace sparsetile
