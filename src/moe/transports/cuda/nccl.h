#pragma once

#include <array>
#include <climits>
#include <cstddef>

#include "gpu/cuda/shared_library.h"

// The part of NCCL's API that we use, declared here so that building needs no NCCL.

namespace sparsetile::moe {

struct Nccl {
  using Handle = void*;
  template <class... Args>
  using Call = gpu::Symbol<Args...>;

  /// 2.17, which has the `Config` below. Later versions fill in the fields that they have added.
  static constexpr int kOldestVersion = 21700;
  static constexpr int kRemoteError = 6;
  static constexpr int kInProgress = 7;
  static constexpr int kBytes = 1;

  struct Id {
    std::array<char, 128> bytes{};
  };

  struct Config {
    static constexpr int kUnset = INT_MIN;

    std::size_t size = sizeof(Config);
    unsigned magic = 0xCAFEBEEF;
    unsigned version = kOldestVersion;
    int blocking = 1;
    int cluster_size = kUnset;
    int min_blocks = kUnset;
    int max_blocks = kUnset;
    const char* network = nullptr;
  };

  void* library;

  Call<int*> version{library, "ncclGetVersion"};
  Call<Id*> make_id{library, "ncclGetUniqueId"};
  Call<Handle*, int, Id, int, Config*> connect{library, "ncclCommInitRankConfig"};
  Call<Handle> destroy{library, "ncclCommDestroy"};
  Call<Handle> abort{library, "ncclCommAbort"};
  Call<Handle, int*> state{library, "ncclCommGetAsyncError"};
  Call<> begin_group{library, "ncclGroupStart"};
  Call<> end_group{library, "ncclGroupEnd"};
  // Data, count, type, peer, communicator, stream.
  Call<void*, std::size_t, int, int, Handle, Handle> send{library, "ncclSend"};
  Call<void*, std::size_t, int, int, Handle, Handle> receive{library, "ncclRecv"};

  /// The meaning of a status, and NCCL's last complaint.
  std::string describe(int status) const;
  /// Throws DeviceError unless the status is success.
  void require(const char* call, int status) const;
};

/// Throws DeviceError, with the reason, when there is none or it is too old.
const Nccl& nccl();

}  // namespace sparsetile::moe
