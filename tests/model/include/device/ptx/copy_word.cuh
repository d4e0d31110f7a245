#pragma once

#include "device/ptx/thread.cuh"

namespace sparsetile::ptx {

using model::copy_start_async;
using model::copy_two_words_async;
using model::copy_word_async;

}  // namespace sparsetile::ptx
