#pragma once

#include "sparsetile/error.h"
#include "sparsetile/indexer.h"
#include "sparsetile/merge.h"
#include "sparsetile/mla.h"
#include "sparsetile/pages.h"
#include "sparsetile/runtime.h"
#include "sparsetile/tensor.h"
