// Compiles every kernel for the instruction set of the file that includes this.
#include "attend.h"
#include "delta.h"
#include "experts.h"
#include "linear.h"
#include "lookup.h"
#include "packed.h"
#include "read.h"
#include "residual.h"
#include "rowwise.h"
#include "sample.h"

kernel KERNELS[OP_KINDS] = {
    [EMBED] = {count_rowwise, run_embed},     [NORM] = {count_norm, run_norm},
    [LINEAR] = {count_linear, run_linear},    [SWIGLU] = {count_rowwise, run_swiglu},
    [PREPARE] = {count_prepare, run_prepare}, [PACKED] = {count_packed, run_packed},
    [ADD] = {count_rowwise, run_add},         [GATHER] = {count_rowwise, run_gather},
    [ANGLES] = {count_rowwise, run_angles},   [APPEND] = {count_append, run_append},
    [ATTEND] = {count_attend, run_attend},    [MERGE] = {count_merge, run_merge},
    [SAMPLE] = {count_sample, run_sample},    [READ] = {count_read, run_read},
    [DELTA] = {count_delta, run_delta},       [SIGMOID_GATE] = {count_rowwise, run_sigmoid_gate},
    [LOOKUP] = {count_rowwise, run_lookup},   [SPLIT] = {count_none},
    [ROUTE] = {count_rowwise, run_route},     [SORT] = {count_sort, run_sort},
    [SCATTER] = {count_rowwise, run_scatter}, [GROUPED] = {count_grouped, run_grouped},
    [COMBINE] = {count_rowwise, run_combine}, [ADD_NORMED] = {count_rowwise, run_add_normed},
    [SCALE] = {count_rowwise, run_scale},     [GATE_COLUMNS] = {count_rowwise, run_gate_columns},
};
