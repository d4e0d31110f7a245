#pragma once

#include "sparsetile/attention.h"
#include "sparsetile/error.h"
#include "sparsetile/expression.h"
#include "sparsetile/indexer.h"
#include "sparsetile/mask.h"
#include "sparsetile/merge.h"
#include "sparsetile/mla.h"
#include "sparsetile/moe_mpi.h"
#include "sparsetile/pages.h"
#include "sparsetile/reduce_rows.h"
#include "sparsetile/runtime.h"
#include "sparsetile/tensor.h"
