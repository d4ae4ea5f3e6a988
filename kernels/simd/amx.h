// The tile unit: 8 registers of up to 16 rows of 64 bytes. A product adds to each
// 32-bit sum the products of a row of its left tile and a column of words of its right.
//
// These are assembly, because GCC's intrinsics do not say that they touch memory.
#pragma once

#include <stdint.h>

enum { SIDE = 16 }; // of a tile of sums

typedef struct {
  _Alignas(64) uint8_t palette;
  uint8_t reserved[15];
  uint16_t bytes[16]; // of a row
  uint8_t rows[16];
} tile_shapes;

static inline void shape_tile(tile_shapes *s, int tile, int rows, int bytes) {
  s->palette = 1, s->rows[tile] = bytes > 0 ? rows : 0, s->bytes[tile] = bytes;
}

#define TILES_BEGIN(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(shapes))
// Spares the kernel 8 KiB in each switch of threads, and lets the core sleep deeply.
#define TILES_END() __asm__ volatile("tilerelease")
#define TILE_ZERO(t) __asm__ volatile("tilezero %%tmm%c0" ::"i"(t))
#define TILE_LOAD(t, from, stride) \
  __asm__ volatile("tileloadd (%1,%2), %%tmm%c0" ::"i"(t), "r"(from), "r"((int64_t)(stride)) : "memory")
#define TILE_STORE(t, to, stride) \
  __asm__ volatile("tilestored %%tmm%c0, (%1,%2)" ::"i"(t), "r"(to), "r"((int64_t)(stride)) : "memory")
// The kind is bf16ps, or for bytes b, then s or u for each side's sign, then d.
#define TILE_PRODUCT(kind, sums, left, right) \
  __asm__ volatile("tdp" #kind " %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(sums), "i"(left), "i"(right))
