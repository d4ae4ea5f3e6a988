// The small kernels around a product of many rows.
#include "units.cuh"

// Unmerged is a wgmm whose k was split.
struct Unmerged {
  Outputs out;
  Division division;
  int n;

  // merge gives each thread of a row what Columns::write takes.
  template <class T>
  DEVICE void merge(int row, int first_thread, int threads) const {
    using Sums = Columns<kWgmmCols>;
    for (int thread = first_thread; thread < division.column_blocks * Sums::kLanes; thread += threads) {
      Sums::merge<T>(out, division, n, row, thread / Sums::kLanes, thread % Sums::kLanes * 4);
    }
  }
};

// Merge adds the shares.
//
// Bound   Latency.
template <class T>
struct Merge : Block<128, 0, 8> {
  using Args = Unmerged;

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    a.merge<T>(blockIdx.x, blockIdx.y * kThreads + threadIdx.x, a.division.column_blocks * kWgmmCols);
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

// Arranged is inputs as arranged_at lays them out, with zeros up to a whole record.
struct Arranged {
  Half* at;
  int rows, k;

  // width is what whole warps cover.
  DEVICE int width() const { return ceil_div(k, 256) * 256; }

  // trade swaps one of two words with the lane that differs in a bit: a step of a transposition.
  static DEVICE void trade(uint32_t& low, uint32_t& high, int bit) {
    const bool upper = lane_id() & bit;
    const uint32_t theirs = shuffle_xor(upper ? low : high, bit);
    low = upper ? theirs : low, high = upper ? high : theirs;
  }

  // store takes a warp's 256 columns, 8 from each lane.
  DEVICE void store(int row, int col, uint4 pairs) const {
    trade(pairs.x, pairs.y, 2), trade(pairs.z, pairs.w, 2);
    trade(pairs.x, pairs.z, 4), trade(pairs.y, pairs.w, 4);
    const int place = (col & ~63) | (col & 8) << 2 | (col & 48) >> 1;
    if (col / kRecordCols * kRecordCols < k) as<uint4>(at + arranged_at(rows, row, place)) = pairs;
  }
};

// Arrange takes plain inputs. A warp owns 256 columns of 4 rows.
//
// Bound   Memory for many rows, latency for few.
struct Arrange : Block<64> {
  struct Args {
    Arranged out;
    const Half* x;
    const int* gather;   // the row of x for each row; may be null
    const int* offsets;  // unless null, only the rows from the first to the last of these exist
    int experts;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int top = blockIdx.x * 8 + warp_id() * 4, col = blockIdx.y * 256 + lane_id() * 8;
    const int first = a.offsets ? a.offsets[0] : 0, end = a.offsets ? a.offsets[a.experts] : a.out.rows;
    uint4 pairs[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = top + i;
      if (row >= first && row < end && col < a.out.k) pairs[i] = as<uint4>(a.x + int64_t{a.gather ? a.gather[row] : row} * a.out.k + col);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (top + i < end) a.out.store(top + i, col, pairs[i]);
    }
  }
};
EXPORT_KERNEL(arrange, Arrange)

// Relay prepares and arranges a row of inputs, after it has merged the product that they come from.
//
// Bound   Memory for many rows, latency for few.
template <class T>
struct Relay : Block<kPrepareThreads, kPrepareThreads / 32 * sizeof(float2), 2> {
  struct Args {
    Arranged out;
    Inputs in;
    Unmerged from;  // may have no columns
  };

  static DEVICE void run(const Args& a) {
    release_next();
    prefetch_inputs(a.in, a.out.k);
    await_previous();
    const int row = blockIdx.x;
    a.from.template merge<T>(row, threadIdx.x, kThreads);
    sync_block();
    prepare_row<T>(a.in, a.in.row(row, a.out.k), a.out.k, a.out.width(), shared_memory<float2>(), [&](int col, float (&v)[8], float scale) {
      a.out.store(row, col, narrow_inputs<T>(a.in, v, scale));
    });
  }
};
EXPORT_KERNEL_16(relay, Relay)
