// How wgmma finds a matrix in shared memory, and what Hopper's kernels share beside their PTX.
// hopper.cuh and its twin include it.
#pragma once

// HopperBlock gives a kernel struct its launch shape, as Block does, in warpgroups.
template <int kGroupCount, int kShared, int kResident = 1>
struct HopperBlock {
  static constexpr int kThreads = 128 * kGroupCount, kWarps = 4 * kGroupCount;
  static constexpr int kSharedBytes = (kShared + 1023) / 1024 * 1024, kBlocksPerSM = kResident;
  static_assert(kResident * (kSharedBytes + 1024) <= 228 * 1024, "must fit an SM");
};

// warpgroup_id is known to the compiler as the same in all lanes, which keeps wgmma asynchronous.
DEVICE int warpgroup_id() { return shuffle(static_cast<int>(threadIdx.x / 128), 0); }

// A panel has rows of 128 bytes, and starts at a multiple of 1,024. swizzle returns where a row
// keeps one of its eight runs of 16 bytes.
DEVICE int swizzle(int row, int run) { return row * 128 + (run ^ row % 8) * 16; }

// Operand describes 16 values of k in panels.
//
// A panel's rows are those of a, or the columns of b, with k along them: the next 16 of k are
// 32 bytes on, and after four times, in another panel. For a kTransposed b the rows are k: the next
// 16 are 2,048 bytes on, and each further 64 columns are in a panel panel_bytes after the last.
struct Operand {
  uint64_t bits;

  static DEVICE Operand at(const void* panel, int panel_bytes = 16) {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
    return {kSwizzle128 | kEightRows | ((shared_address(panel) & 0x3ffff) / 16 | panel_bytes / 16 << 16)};
  }
  DEVICE Operand operator+(int bytes) const {
    return {bits >> 32 << 32 | (static_cast<uint32_t>(bits) + static_cast<uint32_t>(bytes) / 16)};
  }
};

template <class Value, int kCount>
DEVICE void pin(Value (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) pin(values[i]);
}
