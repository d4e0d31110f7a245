#pragma once

#include <array>
#include <cstdint>

#include "gpu/cuda/shared_library.h"

// The part of MPI that we use, declared here so that building needs no MPI.

namespace sparsetile::moe {

struct Mpi {
  /// Open MPI's handles are pointers, and MPICH's are ints. On a little-endian machine, a word that
  /// starts as zero carries either.
  using Handle = std::uintptr_t;
  /// Larger than that of any MPI.
  using Status = std::array<std::uint64_t, 8>;
  template <class... Args>
  using Call = gpu::Symbol<Args...>;

  void* library;
  Handle byte_type = 0;
  Handle errors_return = 0;
  int any_source = -1;
  bool is_open_mpi = false;

  Call<int*> initialized{library, "MPI_Initialized"};
  Call<int*> finalized{library, "MPI_Finalized"};
  Call<char*, int*> version{library, "MPI_Get_library_version"};
  Call<int, char*, int*> describe{library, "MPI_Error_string"};

  Call<Handle, int*> rank{library, "MPI_Comm_rank"};
  Call<Handle, int*> size{library, "MPI_Comm_size"};
  Call<Handle, int*> is_between_groups{library, "MPI_Comm_test_inter"};
  Call<Handle, Handle*, Handle*> duplicate{library, "MPI_Comm_idup"};
  Call<Handle, Handle> set_error_handler{library, "MPI_Comm_set_errhandler"};
  Call<Handle*> free{library, "MPI_Comm_free"};

  // Data, count, type, peer, tag, communicator, request.
  Call<void*, int, Handle, int, int, Handle, Handle*> send{library, "MPI_Isend"};
  Call<void*, int, Handle, int, int, Handle, Handle*> receive{library, "MPI_Irecv"};
  Call<Handle*, int*, Status*> test{library, "MPI_Test"};
  Call<int, int, Handle, int*, Status*> probe{library, "MPI_Iprobe"};
  Call<Handle*> cancel{library, "MPI_Cancel"};
  Call<Handle*> forget{library, "MPI_Request_free"};

  /// Whether `MPI_Init` has been called, and `MPI_Finalize` has not.
  bool is_running() const;
  /// The communicator of a Fortran handle. Throws InvalidArgument for one that names none.
  Handle communicator(int handle) const;
  /// Throws Error unless the status is success.
  void require(int status, int peer = -1) const;
};

/// The MPI that this process has loaded. Throws Unsupported if there is none, or of another ABI.
const Mpi& mpi();

}  // namespace sparsetile::moe
