#pragma once

namespace sparsetile::test {

/// Where this thread's arrays are copied and its calls are queued. Null is the default stream.
inline thread_local void* thread_stream = nullptr;

}  // namespace sparsetile::test
