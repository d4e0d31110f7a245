#pragma once

#include "sparsetile/export.h"
#include "sparsetile/moe.h"

namespace sparsetile::moe {

/// The processes of an MPI communicator, for `join`. All of them call it, after `MPI_Init`, and it
/// waits `timeout` seconds for them. Each step of joining may then take as long, and at least 60 s.
///
/// `handle` is `MPI_Comm_c2f(communicator)`, or mpi4py's `py2f()`. The MPI is the one that the
/// process has loaded: Open MPI, or one with MPICH's ABI. The ranks greet each other on the
/// communicator with tag 32767, and from then on use a duplicate of it. Make one for each group.
SPARSETILE_API Communicator mpi_communicator(int handle, double timeout = 60);

}  // namespace sparsetile::moe
