// What surrounds the products of a mixture of experts. A pair is one of a row's choices: pair
// row * taken + i is its choice i. Few rows need only Score. More are routed, sorted by expert
// for the grouped products, and combined again.
#include "routing.cuh"

#include "linear.cuh"

// Score is the router's product for few rows, with the norm before it.
//
// Bound   The wait between kernels.
// Work    A block owns one expert of one row, so all loads are in flight at once.
//         The first also writes the normalised row.
template <class T>
struct Score : Block<256, 64> {
  struct Args {
    const void* x;  // fp32 where there is a norm
    const float* norm;
    Half* normed;
    const Half* router;
    const float* bias;
    float* scores;
    float eps;
    int width, stride;
  };

  static DEVICE float load_row(float (&v)[8], const Args& a, int col) {
    const int64_t at = int64_t{blockIdx.y} * a.width + col;
    if (!a.norm) {
      load8<T>(v, static_cast<const Half*>(a.x) + at);
      return 0.f;
    }
    float scale[8];
    load8(v, static_cast<const float*>(a.x) + at);
    load8(scale, a.norm + col);
    const float squares = sum_squares(v);
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] *= scale[i];
    return squares;
  }

  struct Sums {
    DEVICE float2 operator()(float2 a, float2 b) const { return {a.x + b.x, a.y + b.y}; }
  };

  static DEVICE void run(const Args& a) {
    const Half* weights = a.router + int64_t{blockIdx.x} * a.width;
    for (int col = threadIdx.x * 16; col < a.width; col += kThreads * 16) {
      prefetch_l2(weights + col);
      if (a.norm && blockIdx.x == 0) prefetch_l2(a.norm + col);
    }
    const float bias = a.bias ? a.bias[blockIdx.x] : 0.f;
    await_previous();
    release_next();

    float2 sums = {};
    float v[8], w[8];
#pragma unroll 2
    for (int col = threadIdx.x * 8; col < a.width; col += kThreads * 8) {
      load8<T>(w, weights + col);
      sums.y += load_row(v, a, col);
#pragma unroll
      for (int i = 0; i < 8; i++) sums.x += v[i] * w[i];
    }
    sums = reduce_block<kWarps>(sums, Sums{}, shared_memory<float2>());
    const float factor = a.norm ? rsqrtf(sums.y / a.width + a.eps) : 1.f;
    if (threadIdx.x == 0) a.scores[blockIdx.y * a.stride + blockIdx.x] = sums.x * factor + bias;

    for (int col = threadIdx.x * 8; col < a.width && a.norm && blockIdx.x == 0; col += kThreads * 8) {
      load_row(v, a, col);
#pragma unroll
      for (float& value : v) value *= factor;
      store8<T>(a.normed + int64_t{blockIdx.y} * a.width + col, v);
    }
  }
};

// Routed is what routing and sorting write for each pair.
struct Routed {
  uint16_t* experts;
  float* weights;
  int* places;  // the pair's sorted row
  int rows, taken;
};

// Route gives each row a warp.
struct Route : Block<128> {
  struct Args {
    Routing routing;
    Routed routed;
  };

  static DEVICE void run(const Args& a) {
    const int row = blockIdx.x * kWarps + warp_id(), pair = row * a.routed.taken + lane_id();
    await_previous();
    release_next();
    if (row >= a.routed.rows) return;
    const Choice choice = choose(a.routing, row);
    if (lane_id() < a.routed.taken) a.routed.experts[pair] = choice.expert, a.routed.weights[pair] = choice.weight;
  }
};

// Sort orders the pairs by expert, and otherwise as they were, so a rerun gives the same bits.
//
// Work    A block owns an expert and reads all pairs, which are few: no block waits for another.
//         A thread counts those in its own range, and then numbers the expert's.
struct Sort : Block<512, 2 * 16 * sizeof(int)> {
  struct Args {
    Routed routed;
    int *offsets, *sources;  // see cuda.Grouped
  };

  template <class Visit>
  static DEVICE void each_pair(const Routed& r, Visit visit) {
    const int pairs = r.rows * r.taken, each = 8 * ceil_div(pairs, 8 * kThreads), first = threadIdx.x * each;
    for (int at = first; at < min(first + each, pairs); at += 8) {
      uint32_t words[4];
      load_words<4>(words, r.experts + at);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        if (at + i < pairs) visit(at + i, words[i / 2] >> i % 2 * 16 & 0xffff);
      }
    }
  }

  static DEVICE void run(const Args& a) {
    int *const scratch = shared_memory<int>(), *const of_warps = scratch + kWarps;
    await_previous();
    release_next();
    int lower = 0, own = 0;
    each_pair(a.routed, [&](int, uint32_t expert) { lower += expert < blockIdx.x, own += expert == blockIdx.x; });

    int through = own;
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2) {
      const int before = shuffle(through, lane_id() - gap);
      if (lane_id() >= gap) through += before;
    }
    if (lane_id() == 31) of_warps[warp_id()] = through;
    int place = reduce_block<kWarps>(lower, Sum{}, scratch) + through - own;
    for (int warp = 0; warp < warp_id(); warp++) place += of_warps[warp];

    if (threadIdx.x == 0 && blockIdx.x == 0) a.offsets[0] = 0;
    if (threadIdx.x == kThreads - 1) a.offsets[blockIdx.x + 1] = place + own;
    if (own == 0) return;
    each_pair(a.routed, [&](int pair, uint32_t expert) {
      if (expert == blockIdx.x) a.routed.places[pair] = place, a.sources[place++] = pair / a.routed.taken;
    });
  }
};

// Spread writes each pair's input to its sorted row, in the order that its expert's columns have.
struct Spread : Block<256> {
  struct Args {
    Routed routed;
    Half* out;
    const Half* x;
    const int* orders;
    int width;
  };

  static DEVICE void run(const Args& a) {
    await_previous();
    release_next();
    const int pair = blockIdx.x, *order = a.orders + int64_t{a.routed.experts[pair]} * a.width;
    const Half* from = a.x + int64_t{pair / a.routed.taken} * a.width;
    Half* to = a.out + int64_t{a.routed.places[pair]} * a.width;
    for (int col = threadIdx.x; col < a.width; col += kThreads) to[col] = from[order[col]];
  }
};

// Combine sums each row's results by their weights, in the order of its choices.
//
// Bound   Memory.
template <class T>
struct Combine : Block<128> {
  struct Args {
    Routed routed;
    void* y;
    const Half* results;
    int width;
    Output kind;
  };

  static DEVICE void run(const Args& a) {
    const int first = blockIdx.x * a.routed.taken, col = (blockIdx.y * kThreads + threadIdx.x) * 8;
    const int64_t at = int64_t{blockIdx.x} * a.width + col;
    float* const wide = static_cast<float*>(a.y) + at;
    await_previous();
    release_next();
    if (col >= a.width) return;
    float sums[8] = {}, before[8] = {};
    if (a.kind == Output::kAddToFloat) load8(before, wide);
#pragma unroll 4
    for (int pair = first; pair < first + a.routed.taken; pair++) {
      float v[8];
      load8<T>(v, a.results + int64_t{a.routed.places[pair]} * a.width + col);
#pragma unroll
      for (int i = 0; i < 8; i++) sums[i] += a.routed.weights[pair] * v[i];
    }
    if (a.kind == Output::kHalf) return store8<T>(static_cast<Half*>(a.y) + at, sums);
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      as<float4>(wide + i) = plus({before[i], before[i + 1], before[i + 2], before[i + 3]}, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    }
  }
};

EXPORT_KERNEL_16(score, Score)
EXPORT_KERNEL(route, Route)
EXPORT_KERNEL(sort_pairs, Sort)
EXPORT_KERNEL(spread, Spread)
EXPORT_KERNEL_16(combine, Combine)
