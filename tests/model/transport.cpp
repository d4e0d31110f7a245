#include "moe/transport.h"

#include "core/errors.h"

namespace sparsetile::moe {

std::unique_ptr<Transport> cuda_transport(const Communicator& /*communicator*/,
                                          const Group& /*group*/, std::size_t /*window_bytes*/) {
  fail<Unsupported>("join", "the host model's card belongs to one process");
}

}  // namespace sparsetile::moe
