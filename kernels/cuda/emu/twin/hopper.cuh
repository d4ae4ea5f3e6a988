// The twin of ../../hopper.cuh. Copies and products happen as late as a card may do them,
// which exposes a missing wait, and a buffer that is released too early.
#pragma once

#include <deque>

#include "ptx.cuh"

#define HOPPER 1

template <class T>
inline T* swizzled_memory() { return shared_memory<T>(); }

inline uint32_t shared_address(const void* at) { return static_cast<const char*>(at) - emu::shared; }

template <int kCount>
inline void shrink_registers() {}
template <int kCount>
inline void grow_registers() {}
inline void fence_async() {}
inline void wgmma_fence() {}
inline void pin(float&) {}
inline void pin(const char*&) {}
inline void pin(uint32_t&) {}

namespace emu {

struct Named {
  int arrived, openings;
};

// Transfer is a copy that a barrier counts: in bytes, or where it has none, as an arrival.
struct Transfer {
  void *barrier, *to;
  const void* from;
  int bytes;
  bool counted;
};

// Product is one warp's part of a wgmma.
struct Product {
  float* sums[32];
  uint32_t a[32][4];
  uint64_t a_at, b_at;  // a_at is 0 where a came in registers
  int columns, group;
  bool transposed, add;
  float2 (*unpack)(uint32_t);
};

static Named named[16];
static std::vector<Transfer> transfers;
static std::deque<Product> products[kMaxThreads / 32];
static int product_groups[kMaxThreads / 32];

// element reads an operand in 128-byte swizzle, as the PTX manual lays it out.
static float element(const Product& p, uint64_t operand, bool transposed, int index, int k) {
  if (operand >> 62 != 1) fail("an operand is not swizzled by 128 bytes");
  const int start = (operand & 0x3fff) * 16, leading = (operand >> 16 & 0x3fff) * 16, stride = (operand >> 32 & 0x3fff) * 16;
  const int at = start + (transposed ? index / 64 * leading + index % 64 * 2 + k / 8 * stride + k % 8 * 128
                                     : index / 8 * stride + index % 8 * 128 + k * 2);
  return p.unpack(*reinterpret_cast<const uint16_t*>(shared + (at ^ (at >> 7 & 7) << 4))).x;
}

static void multiply(const Product& p, int warp) {
  float left[16][16];
  for (int k = 0; k < 16; k++) {
    for (int row = 0; row < 16; row++) {
      left[k][row] = p.a_at ? element(p, p.a_at, false, warp % 4 * 16 + row, k)
                            : p.unpack(p.a[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2] >> k % 2 * 16).x;
    }
  }
  for (int col = 0; col < p.columns; col++) {
    float column[16] = {};
    for (int k = 0; k < 16; k++) {
      const float right = element(p, p.b_at, p.transposed, col, k);
      for (int row = 0; row < 16; row++) column[row] += left[k][row] * right;
    }
    for (int row = 0; row < 16; row++) {
      float& sum = p.sums[row % 8 * 4 + col % 8 / 2][col / 8 * 4 + row / 8 * 2 + col % 2];
      sum = p.add ? sum + column[row] : column[row];
    }
  }
}

// Share is one lane's part of a Product.
struct Share {
  float* sums;
  const uint32_t* a;
  uint64_t a_at, b_at;
  int columns;
  bool transposed, add;
  float2 (*unpack)(uint32_t);
};

__attribute__((noinline)) static void issue(Share share) {
  wait_for_warp(&share, [](void* const* lanes) {
    const Share& first = *static_cast<Share*>(lanes[0]);
    const int warp = threadIdx.x / 32;
    Product p = {{}, {}, first.a_at, first.b_at, first.columns, product_groups[warp], first.transposed, first.add, first.unpack};
    for (int lane = 0; lane < 32; lane++) {
      const Share& s = *static_cast<Share*>(lanes[lane]);
      if (s.a_at != p.a_at || s.b_at != p.b_at) fail("lanes give wgmma different operands");
      p.sums[lane] = s.sums;
      if (s.a) memcpy(p.a[lane], s.a, sizeof p.a[lane]);
    }
    products[warp].push_back(p);
  });
}

}  // namespace emu

inline void sync_named(int name, int threads) {
  emu::Named& barrier = emu::named[name];
  const int before = barrier.openings;
  emu::progressed = true;
  if (++barrier.arrived == threads) barrier = {0, before + 1};
  emu::wait_until([&] { return barrier.openings != before; });
}

struct alignas(8) Barrier {
  int64_t arrivals : 16, pending : 16, bytes : 30, phase : 2;

  void init(int count) {
    *this = {count, count, 0, 0};
    auto& all = emu::transfers;  // an earlier block may have left some
    all.erase(std::remove_if(all.begin(), all.end(), [&](const emu::Transfer& t) { return t.barrier == this; }), all.end());
  }
  void arrive() { count(1, 0); }
  void arrive_expecting(int expected) { count(1, -expected); }
  __attribute__((noinline)) void arrive_after_copies() {
    for (const emu::Copy& copy : emu::current->copies) emu::transfers.push_back({this, copy.to, copy.from, 16, false});
    emu::current->copies.clear();
    emu::transfers.push_back({this, nullptr, nullptr, 0, true});
    emu::progressed = true;
  }
  __attribute__((noinline)) void await(int parity) {
    emu::wait_until([&] {
      if (phase == parity) land();
      return phase != parity;
    });
  }

  void count(int arrived, int landed) {
    emu::progressed = true;
    if ((pending -= arrived) < 0) emu::fail("a barrier has too many arrivals");
    if ((bytes -= landed) == 0 && pending == 0) pending = arrivals, phase ^= 1;
  }
  void land() {
    auto& all = emu::transfers;
    all.erase(std::remove_if(all.begin(), all.end(), [&](const emu::Transfer& t) {
      if (t.barrier != this) return false;
      if (t.bytes) t.from ? memcpy(t.to, t.from, t.bytes) : memset(t.to, 0, t.bytes);
      if (t.counted) count(t.bytes == 0, t.bytes);
      return true;
    }), all.end());
  }
};

inline void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier) {
  aligned16(to), aligned16(static_cast<const char*>(aligned16(from)) + bytes);
  memset(to, 0xff, bytes);
  emu::transfers.push_back({&barrier, to, from, bytes, true});
  emu::progressed = true;
}

inline void wgmma_commit() {
  emu::wait_for_warp(nullptr, [](void* const*) { emu::product_groups[threadIdx.x / 32]++; });
}

template <int kPending>
inline void wgmma_await() {
  emu::wait_for_warp(nullptr, [](void* const*) {
    const int warp = threadIdx.x / 32;
    for (auto& queue = emu::products[warp]; !queue.empty() && queue[0].group < emu::product_groups[warp] - kPending; queue.pop_front()) {
      emu::multiply(queue[0], warp);
    }
  });
}

#include "operands.cuh"

template <class T, bool kTransposed = false, int kEights>
inline void wgmma(float (&sum)[kEights][4], Operand a, Operand b, bool add = true) {
  emu::issue({sum[0], nullptr, a.bits, b.bits, 8 * kEights, kTransposed, add, T::unpack});
}

template <class T, bool kTransposed = false, int kEights>
inline void wgmma(float (&sum)[kEights][4], const uint32_t (&a)[4], Operand b, bool add = true) {
  emu::issue({sum[0], a, 0, b.bits, 8 * kEights, kTransposed, add, T::unpack});
}
