#pragma once

// What a kernel, compiled for the host, calls in the model. Like the kernels, this file includes
// no standard header. src/device/ptx says what each instruction does.

#include "device/tensor_map.h"
#include "device/types.h"

#pragma GCC visibility push(default)
namespace sparsetile::model {

int thread_index();
int block_index();
int block_count();
u8* shared_memory();
u32 shared_address(const void* pointer);

/// Lets other threads run.
void yield();
void sync_warp();
void sync_block();
bool sync_threads(int id, int threads, bool vote);
void arrive_at(int id, int threads);
u32 shuffle(u32 value, int source_lane);
u32 ballot(bool vote);
void shrink_registers(int registers);
void grow_registers(int registers);

void mbarrier_init(u32 barrier, int arrivals);
void mbarrier_arrive(u32 barrier);
void mbarrier_expect_bytes(u32 barrier, u32 bytes);
bool mbarrier_test(u32 barrier, u32 parity);
void mbarrier_wait(u32 barrier, u32 parity);

void copy_word_async(u32 target, const void* source, bool present);
void copy_two_words_async(u32 target, const void* source, bool present);
void copy_start_async(u32 target, const void* source, int bytes);
void copy_async(u32 target, const void* source, bool present);
void arrive_after_copies(u32 barrier);
void wait_for_copies();
void commit_copies();
void wait_for_copy_groups(int pending_groups);
void prefetch(const void* address);
void tensor_load(u32 target, const device::TensorMap& map, const int* origin, u32 barrier);
void tensor_store(const device::TensorMap& map, const int* origin, u32 source);
void wait_for_tensor_stores();
void bulk_load(u32 target, const void* source, u32 bytes, u32 barrier);
void bulk_store(void* target, u32 source, u32 bytes);

void load_matrices(u32* matrices, int count, u32 row_address, bool transposed);
void store_matrices(u32 row_address, const u32* matrices, int count, bool transposed);

/// What all the lanes of a warp pass alike to a run of mma.sync: `tiles` of 16 rows, by `columns`.
struct MmaForm {
  device::Half type = device::Half::kBFloat16;
  int tiles = 1;
  int columns = 0;
  /// Replaces `type`, and doubles the depth.
  bool e4m3 = false;
  /// Whether `b` holds ldmatrix's row addresses, one for 16 columns, in place of fragments.
  bool b_in_shared = false;
  bool b_transposed = false;
};

void mma(const MmaForm& form, float* accumulators, const u32* a, const u32* b);

struct Operand {
  u64 descriptor = 0;
  bool k_major = true;

  friend bool operator==(const Operand&, const Operand&) = default;
};

/// What all the lanes of a warp pass alike to one wgmma.
struct WgmmaForm {
  device::Half type = device::Half::kBFloat16;
  int columns = 0;
  Operand a;
  Operand b;
  bool accumulate = false;
  /// Replaces `type`, and doubles the depth.
  bool e4m3 = false;

  friend bool operator==(const WgmmaForm&, const WgmmaForm&) = default;
};

/// `a_registers` is null when A lies in shared memory.
void wgmma(const WgmmaForm& form, float* accumulators, const u32* a_registers);
void wgmma_commit();
void wgmma_wait(int pending_groups);

u16 narrow(device::Half type, float value);
float widen(device::Half type, u16 bits);

}  // namespace sparsetile::model
#pragma GCC visibility pop
