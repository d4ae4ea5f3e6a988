// rope: normalise and rotate a step's queries in place, do the same to its keys,
// and append keys and values to the cache, rounded if it has 8 bits.
//
// Bound   Memory for many rows, latency for few.
// Layout  A row is [queries | keys | values]. The angles are worked out once a
//         step, not once a layer.
// Work    8 lanes own a head (16 if it is over 256), each with runs of 8 values from both of its halves.
// Needs   head_dim is a multiple of 16, and at most 32 * kLanes.
// Oracle  ref.RMSNorm, ref.RoPE and quant.DType.RoundScaled on each head.
#include "cache.cuh"

struct Angles : Block<128> {
  struct Args {
    float* out;  // [row][cosines | sines]
    const float* inv_freq;
    const Row* rows;
    int half;
    float scale;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int i = blockIdx.y * kThreads + threadIdx.x;
    if (i >= a.half) return;
    float sine, cosine;
    sincosf(static_cast<float>(a.rows[blockIdx.x].pos) * a.inv_freq[i], &sine, &cosine);
    float* out = a.out + int64_t{blockIdx.x} * 2 * a.half;
    out[i] = cosine * a.scale;
    out[a.half + i] = sine * a.scale;
  }
};
EXPORT_KERNEL(angles, Angles)

template <class T, int kLanes>
struct RoPE : Block<128, 0, 7> {
  using Runs = float[2][2][8];  // [turn][half of the head]

  struct Args {
    Cache cache;
    Half* qkv;
    const float* angles;
    const Row* rows;
    const float *q_norm, *k_norm;  // may be null
    const float* fixed_scales;     // [keys, values][KV head]; may be null
    int heads;
    float eps;
    Rounding rounding;
    float scale_gain;  // undoes Cache::gain
  };

  // each_run visits this lane's runs, with their first columns.
  template <class Visit>
  static DEVICE void each_run(Runs& runs, int first, int half, Visit visit) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int col = first + i / 2 * kLanes * 8;
      if (col < half) visit(runs[i / 2][i % 2], i % 2 * half + col);
    }
  }

  static DEVICE void rotate(Runs& runs, const float* angles, int first, int half) {
#pragma unroll
    for (int turn = 0; turn < 2; turn++) {
      const int col = first + turn * kLanes * 8;
      if (col >= half) break;
      float cosine[8], sine[8];
      load8(cosine, angles + col);
      load8(sine, angles + half + col);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const float x = runs[turn][0][i], y = runs[turn][1][i];
        runs[turn][0][i] = x * cosine[i] - y * sine[i];
        runs[turn][1][i] = y * cosine[i] + x * sine[i];
      }
    }
  }

  // scale_for returns the scale of an 8-bit head, which is NaN if any value is not finite.
  static DEVICE float scale_for(Runs& runs, int first, int half, float fixed, float largest) {
    float most = 0.f, poison = 0.f;
    each_run(runs, first, half, [&](float (&v)[8], int) {
#pragma unroll
      for (float value : v) most = fmaxf(most, fabsf(value)), poison += 0.f * value;
    });
    most = reduce_lanes<kLanes>(most, Max{});
    return (fixed ? fixed : most ? most / largest : 1.f) + reduce_lanes<kLanes>(poison, Sum{});
  }

  static DEVICE void run(const Args& a) {
    release_next();
    const Row row = a.rows[blockIdx.x];
    const int dim = a.cache.head_dim, half = dim / 2, kv_heads = a.cache.kv_heads;
    const int all_heads = a.heads + 2 * kv_heads, head = (blockIdx.y * kThreads + threadIdx.x) / kLanes;
    const bool live = row.slot >= 0 && head < all_heads;
    const bool is_query = head < a.heads, is_value = head >= a.heads + kv_heads;
    const float* norm = is_value ? nullptr : is_query ? a.q_norm : a.k_norm;
    const int first = live ? threadIdx.x % kLanes * 8 : half, at = row.pos % kPageSize;

    Half* in = a.qkv + (int64_t{blockIdx.x} * all_heads + head) * dim;
    char* page = nullptr;
    float fixed_scale = 0.f;
    if (live && !is_query) {
      page = a.cache.keys(a.cache.table(row.slot)[row.pos / kPageSize], (head - a.heads) % kv_heads);
      if (is_value) page += a.cache.values_offset;
      if (a.fixed_scales) fixed_scale = a.fixed_scales[head - a.heads];
    }
    await_previous();

    Runs runs;
    each_run(runs, first, half, [&](float (&v)[8], int col) { load8<T>(v, in + col); });
    if (a.q_norm || a.k_norm) {
      float squares = 0.f;
      each_run(runs, first, half, [&](float (&v)[8], int) { squares += sum_squares(v); });
      const float inverse = rsqrtf(reduce_lanes<kLanes>(squares, Sum{}) / dim + a.eps);
      each_run(runs, norm ? first : half, half, [&](float (&v)[8], int col) {
#pragma unroll
        for (int i = 0; i < 8; i++) v[i] *= inverse * norm[col + i];
      });
    }
    if (!is_value) rotate(runs, a.angles + int64_t{blockIdx.x} * dim, first, half);

    const float scale = a.rounding.largest ? scale_for(runs, first, half, fixed_scale, a.rounding.largest) : 1.f;
    if (!page || !a.rounding.largest) {
      Half* out = page ? reinterpret_cast<Half*>(page) + at * dim : in;
      return each_run(runs, first, half, [&](float (&v)[8], int col) { store8<T>(out + col, v); });
    }
    each_run(runs, first, half, [&](float (&v)[8], int col) {
#pragma unroll
      for (int i = 0; i < 8; i++) page[at * dim + col / 16 * 16 + 2 * i + col / 8 % 2] = a.rounding.code(v[i] / scale);
    });
    if (first == 0) as<float>(page + kPageSize * dim + 4 * at) = scale * a.scale_gain;
  }
};
EXPORT_KERNEL_16(rope_8, RoPE, 8)
EXPORT_KERNEL_16(rope_16, RoPE, 16)
