#pragma once

#include "../ptx/params.h"

namespace sparsetile::probe {

/// The fixed operand and two stages. Four mbarriers follow.
inline constexpr int kRingBytes = 3 * kSlabBytes;
inline constexpr int kRingOutputWords = 64 * 64;

enum class Fault : u8 {
  kNone,
  kDroppedWait,
  kWrongPhase,
  kWrongSwizzle,
  kEarlyRelease,
  kDroppedWgmmaWait,
  kReadPastList,
};

enum class Misuse : u8 {
  kUnwrittenShared,
  kReadPastShared,
  kMisalignedPointer,
  kCopyPastBuffer,
  kCopyPastShared,
  kMisalignedCopy,
  kExitDuringCopy,
  kUninitialisedMbarrier,
  kLonelyBarrier,
  kDivergentWarp,
  kTooManyRegisters,
  kUnmodelledDescriptor,
};

}  // namespace sparsetile::probe
