// The small kernels around a product of many rows.
#include "units.cuh"

// Merge adds the shares of a product whose k was split. A thread takes what Columns::write does.
//
// Bound   Latency.
template <class T>
struct Merge : Block<128, 0, 8> {
  struct Args {
    Outputs out;
    Division division;
    int n;
  };

  static DEVICE void run(const Args& a) {
    using Sums = Columns<256>;
    release_next();
    const int thread = blockIdx.y * kThreads + threadIdx.x, row = blockIdx.x;
    const int block = thread / Sums::kLanes, col = thread % Sums::kLanes * 4;
    await_previous();
    if (block < a.division.column_blocks) Sums::merge<T>(a.out, a.division, a.n, row, block, col);
  }
};
EXPORT_KERNEL_16(merge, Merge)

// ListRows cuts each expert's rows into even blocks. A thread takes an expert.
//
// Bound   Latency.
struct ListRows : Block<256, 8 * sizeof(int)> {
  struct Args {
    RowBlock* listed;
    const int* offsets;
    int experts, block_rows;
    int alignment;  // a block counts its rows from a multiple of this
  };

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    int* totals = shared_memory<int>();
    int listed = 0;
    for (int base = 0; base < a.experts; base += kThreads) {
      const int expert = base + threadIdx.x, first = a.offsets[min(expert, a.experts)], end = a.offsets[min(expert + 1, a.experts)];
      const int top = first / a.alignment * a.alignment, count = end > first ? ceil_div(end - top, a.block_rows) : 0;
      int place = count;
      for (int distance = 1; distance < 32; distance *= 2) {
        const int before = shuffle(place, lane_id() - distance);
        if (lane_id() >= distance) place += before;
      }
      sync_block();
      if (lane_id() == 31) totals[warp_id()] = place;
      sync_block();
      place += listed - count;
      for (int warp = 0; warp < kWarps; warp++) listed += totals[warp], place += warp < warp_id() ? totals[warp] : 0;
      for (int i = 0; i < count; i++) {
        const int each = ceil_div(end - top, 16 * count) * 16;
        a.listed[1 + place + i] = {max(first, top + i * each), min(end, top + (i + 1) * each), expert};
      }
    }
    if (threadIdx.x == 0) a.listed[0].end = listed;
  }
};
EXPORT_KERNEL(list_rows, ListRows)

// Arrange prepares a row of inputs, and writes it as arranged_at says, with zeros up to a whole record.
//
// Bound   Memory for many rows, latency for few.
template <class T>
struct Arrange : Block<kPrepareThreads, kPrepareThreads / 32 * sizeof(float2), 3> {
  struct Args {
    Inputs in;
    Half* out;
    const int* gather;  // the input row of each output row; may be null
    int rows, k;
  };

  // trade swaps one of two words with the lane that differs in a bit: a step of a transposition.
  static DEVICE void trade(uint32_t& low, uint32_t& high, int bit) {
    const bool upper = lane_id() & bit;
    const uint32_t theirs = shuffle_xor(upper ? low : high, bit);
    low = upper ? theirs : low, high = upper ? high : theirs;
  }

  static DEVICE void run(const Args& a) {
    release_next();
    prefetch_inputs(a.in, a.k);
    await_previous();
    const int row = blockIdx.x, padded = ceil_div(a.k, kRecordCols) * kRecordCols, whole_warps = ceil_div(a.k, 256) * 256;
    const void* from = a.in.row(a.gather ? a.gather[row] : row, a.k);
    prepare_row<T>(a.in, from, a.k, whole_warps, shared_memory<float2>(), [&](int col, float (&v)[8], float scale) {
      uint4 pairs = narrow_inputs<T>(a.in, v, scale);
      trade(pairs.x, pairs.y, 2), trade(pairs.z, pairs.w, 2);
      trade(pairs.x, pairs.z, 4), trade(pairs.y, pairs.w, 4);
      const int place = (col & ~63) | (col & 8) << 2 | (col & 48) >> 1;
      if (col < padded) as<uint4>(a.out + arranged_at(a.rows, row, place)) = pairs;
    });
  }
};
EXPORT_KERNEL_16(arrange, Arrange)
