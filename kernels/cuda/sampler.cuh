// What the sampler's kernels are made of: a row of logits, and the weights that they cut and draw from.
#pragma once

#include "common.cuh"

constexpr int kMaxTop = 20, kMaxBiases = 1024;
constexpr uint32_t kMaxCount = 0x7fff;  // the bit above it says that the prompt has the token

struct Query {
  int slot;    // negative for padding
  int target;  // negative to draw
  int top;     // negative for no logprobs
  int biases, penalised, top_k;
  float temperature, top_p, min_p, repetition, frequency, presence;
  uint64_t uniform;  // a fraction of 2^53
};

struct Scored {
  int token;
  float value;
};

struct Result {
  Scored chosen, top[kMaxTop];
  int non_finite;
};

constexpr int kThreads = 1024, kWarps = kThreads / 32, kBins = 2 * kThreads;

struct Scratch {
  uint32_t low[kBins], high[kBins];  // a histogram; shared memory has no 64-bit atomic add
  uint64_t warps[kWarps];
  uint64_t found_rest;
  int found_bin;
};

DEVICE Scratch& scratch() { return *shared_memory<Scratch>(); }

template <class T, class Combine>
DEVICE T across_block(T value, Combine combine) {
  sync_block();
  return reduce_block<kWarps>(value, combine, reinterpret_cast<T*>(scratch().warps));
}

// sum_before returns the sum of the earlier lanes' values.
template <class T>
DEVICE T sum_before(T value) {
  T sum = value;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T earlier = shuffle(sum, (lane_id() - step) & 31);
    if (lane_id() >= step) sum += earlier;
  }
  return sum - value;
}

// sum_before_in_block does that for the earlier threads, and gives the sum of them all too.
template <class T>
DEVICE T sum_before_in_block(T value, T& total) {
  T* const warps = reinterpret_cast<T*>(scratch().warps);
  const T before = sum_before(value);
  sync_block();
  if (lane_id() == 31) warps[warp_id()] = before + value;
  sync_block();
  const T of_warp = warps[lane_id()], before_warp = sum_before(of_warp);
  total = shuffle(before_warp + of_warp, 31);
  return before + shuffle(before_warp, warp_id());
}

// Histogram sums masses in kBins bins, in shared memory.
struct Histogram {
  static DEVICE void clear() {
    sync_block();
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) scratch().low[bin] = scratch().high[bin] = 0;
    sync_block();
  }

  static DEVICE void add(int bin, uint64_t mass) {
    const uint32_t low = static_cast<uint32_t>(mass), high = (mass >> 32) + (atomic_add(&scratch().low[bin], low) + low < low);
    if (high) atomic_add(&scratch().high[bin], high);
  }

  static DEVICE uint64_t at(int bin) { return uint64_t{scratch().high[bin]} << 32 | scratch().low[bin]; }

  // find returns the bin in which the running sum reaches goal(the whole sum), which must lie between 1
  // and that sum, and leaves in `rest` how much of the bin it takes.
  template <class Goal>
  static DEVICE int find(Goal goal, uint64_t& rest) {
    Scratch& s = scratch();
    sync_block();
    const int bin = 2 * threadIdx.x;
    const uint64_t first = at(bin), both = first + at(bin + 1);
    uint64_t total;
    const uint64_t before = sum_before_in_block(both, total), wanted = goal(total);
    if (before < wanted && wanted <= before + both) {
      const bool second = wanted > before + first;
      s.found_bin = bin + second;
      s.found_rest = wanted - before - (second ? first : 0);
    }
    sync_block();
    rest = s.found_rest;
    return s.found_bin;
  }
};

// A rank orders tokens by logit, then by lowest id.
DEVICE uint64_t rank_of(int token, float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.f);  // -0 becomes 0
  return uint64_t{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | ~static_cast<uint32_t>(token);
}

DEVICE Scored ranked(uint64_t rank) {
  const uint32_t bits = rank >> 32;
  return {static_cast<int>(~rank), __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits)};
}

// Logits reads a row, with the penalties where it has counts. Both are padded to a multiple of 4.
struct Logits {
  const float* row;
  int vocab;
  const uint16_t* counts = nullptr;
  float repetition = 1.f, frequency = 0.f, presence = 0.f;

  DEVICE float penalise(float logit, uint32_t seen) const {
    if (seen) logit = logit > 0.f ? logit / repetition : logit * repetition;
    return seen & kMaxCount ? logit - ((seen & kMaxCount) * frequency + presence) : logit;
  }

  // each visits a thread's share of a range, which `threads` of them read together. The loop
  // stays short, because a kernel's first pass over its own code is slower than one over a few tokens.
  template <class Visit>
  DEVICE void each(int first, int end, int thread, int threads, Visit visit) const {
#pragma unroll 1
    for (int token = first + thread; token < end; token += threads) visit(token, penalise(row[token], counts ? counts[token] : 0));
  }

  // stream does that with many loads in flight, for a long range that starts at a multiple of 4.
  template <class Visit>
  DEVICE void stream(int first, int end, int thread, int threads, Visit visit) const {
    const int whole = counts ? first : first + max(end - first, 0) / (16 * threads) * (16 * threads);
#pragma unroll 1
    for (int at = first + 4 * thread; at < whole; at += 16 * threads) {
      float4 v[4];
#pragma unroll
      for (int i = 0; i < 4; i++) v[i] = as<float4>(row + at + 4 * threads * i);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int token = at + 4 * threads * i;
        visit(token, v[i].x), visit(token + 1, v[i].y), visit(token + 2, v[i].z), visit(token + 3, v[i].w);
      }
    }
#pragma unroll 2
    for (int token = whole + 4 * thread; token < end; token += 4 * threads) {
      float4 v = as<float4>(row + token);
      if (counts) {
        const uint2 seen = as<uint2>(counts + token);
        if (seen.x | seen.y) {
          v = {penalise(v.x, seen.x & 0xffff), penalise(v.y, seen.x >> 16), penalise(v.z, seen.y & 0xffff), penalise(v.w, seen.y >> 16)};
        }
      }
      visit(token, v.x);
      if (token + 1 < end) visit(token + 1, v.y);
      if (token + 2 < end) visit(token + 2, v.z);
      if (token + 3 < end) visit(token + 3, v.w);
    }
  }

  // each visits this thread's share of the whole row.
  template <class Visit>
  DEVICE void each(Visit visit) const {
    stream(0, vocab, threadIdx.x, kThreads, visit);
  }

  DEVICE uint64_t best(bool& finite) const { return best(0, vocab, finite); }

  // best returns the rank of the best token in a range; `finite` hears of this thread's share.
  DEVICE uint64_t best(int first, int end, bool& finite) const {
    Scored top = {vocab, -kInfinity};
    float zero = 0.f;  // NaN once it has met an infinity or a NaN
    stream(first, end, threadIdx.x, kThreads, [&](int token, float logit) {
      zero = fmaf(logit, 0.f, zero);
      if (logit > top.value) top = {token, logit};
    });
    finite = zero == 0.f;
    return across_block(rank_of(top.token, top.value), Max{});
  }
};

// FewLogits is for the short ranges that survey.cu is left with.
struct FewLogits : Logits {
  template <class Visit>
  DEVICE void stream(int first, int end, int thread, int threads, Visit visit) const {
    Logits::each(first, end, thread, threads, visit);
  }

  template <class Visit>
  DEVICE void each(Visit visit) const {
    stream(0, vocab, threadIdx.x, kThreads, visit);
  }
};

// Share is a goal for Weights::cut.
struct Share {
  float share;
  DEVICE uint64_t operator()(uint64_t total) const { return static_cast<uint64_t>(static_cast<double>(total) * share); }
};

// Weights gives each token a distance below the best, in 2^-26 of a halving,
// and from that its weight, in 2^-40 of the best's.
template <class Source>
struct WeightsOf {
  static constexpr float kPerHalving = 1 << 26;
  static constexpr uint32_t kFarthest = 40u << 26;

  Source logits;
  float best, scale;
  uint32_t cutoff = kFarthest;  // the greatest distance kept

  static DEVICE WeightsOf at(float temperature, const Source& logits, float best) {
    return {logits, best, fminf(kLog2E * kPerHalving / temperature, 1e38f)};
  }

  // A penalty may make the best infinite; fmaxf turns its NaN distance into 0.
  DEVICE uint32_t distance(float logit) const {
    return static_cast<uint32_t>(fminf(fmaxf((best - logit) * scale, 0.f), 4e9f));
  }
  static DEVICE uint64_t weight(uint32_t distance) {
    return static_cast<uint64_t>(fast_exp2(distance * (-1.f / kPerHalving)) * 0x1p40f);
  }

  // cut lowers the cut-off to the least distance within which the kept tokens'
  // mass reaches goal(their whole mass).
  template <class Mass, class Goal>
  DEVICE void cut(Mass mass, Goal goal) {
    cutoff = reach([](uint32_t away) { return away; }, mass, goal);
  }

  // reach does that for any measure(distance), among the tokens that measure from `low` to the cut-off.
  template <class Measure, class Mass, class Goal>
  DEVICE uint32_t reach(Measure measure, Mass mass, Goal goal, uint32_t low = 0) const {
    uint32_t span = cutoff - low;  // the answer lies in [low, low + span]
    uint64_t wanted = 0;
    for (bool whole = true, cuts = true; span > 0; whole = false) {
      int shift = 0;
      while (span >> shift >= kBins) shift++;
      Histogram::clear();
      logits.each([&](int, float logit) {
        const uint32_t away = distance(logit), measured = measure(away);
        if (measured - low <= span) Histogram::add((measured - low) >> shift, mass(away));
      });
      const uint32_t bin = Histogram::find([&](uint64_t total) {
        if (whole) wanted = Max{}(goal(total), uint64_t{1}), cuts = wanted < total;
        return wanted;
      }, wanted);
      if (!cuts) return cutoff;
      low += bin << shift;
      span = min((1u << shift) - 1, span - (bin << shift));
      if (wanted == Histogram::at(bin)) return low + span;  // all of the bin is kept
    }
    return low;
  }

  DEVICE void cut_top(const Query& q) {
    if (q.top_k > 0) cut([](uint32_t) { return uint64_t{1}; }, [&](uint64_t) { return uint64_t(q.top_k); });
    if (q.top_p < 1.f) cut([](uint32_t away) { return weight(away); }, Share{q.top_p});
  }

  // cut_below keeps the tokens that weigh at least that much of the best.
  DEVICE void cut_below(float least) {
    if (least > 0.f) cutoff = min(cutoff, static_cast<uint32_t>(fminf(fabsf(log2f(least)), 40.f) * kPerHalving));
  }

  static DEVICE uint64_t point_in(uint64_t total, uint64_t uniform) {
    return static_cast<uint64_t>(static_cast<unsigned __int128>(total) * uniform >> 53);
  }

  // Tokens nearer the best than `nearest` take no part in a draw.
  DEVICE int draw(uint64_t uniform, uint32_t nearest = 0) const {
    return token_at(0, logits.vocab, nearest, [&](uint64_t total) { return point_in(total, uniform); });
  }

  // token_at returns the token in a range at which the running sum of weights passes point_of(their total).
  // It narrows the range to one warp's share of it, until one id is left.
  template <class Point>
  DEVICE int token_at(int first, int end, uint32_t nearest, Point point_of) const {
    Scratch& s = scratch();
    uint64_t point = 0;
    for (bool whole = true; end - first > 1; whole = false) {
      const int share = end - first > 4 * kWarps ? ceil_div(end - first, 4 * kWarps) * 4 : ceil_div(end - first, kWarps);
      const int mine = first + warp_id() * share;
      uint64_t mass = 0;
      auto add = [&](int, float logit) {
        const uint32_t away = distance(logit);
        if (away >= nearest && away <= cutoff) mass += weight(away);
      };
      share > 32 ? logits.stream(mine, min(mine + share, end), lane_id(), 32, add) : logits.Logits::each(mine, min(mine + share, end), lane_id(), 32, add);
      const uint64_t total = across_block(mass, Sum{});
      if (whole) point = point_of(total);
      const uint64_t warp_mass = s.warps[lane_id()], before = sum_before(warp_mass);
      const int warp = reduce_lanes<32>(int{before + warp_mass <= point}, Sum{});
      point -= shuffle(before, warp);
      first += warp * share;
      end = min(first + share, end);
    }
    return first;
  }
};

using Weights = WeightsOf<Logits>;
using FewWeights = WeightsOf<FewLogits>;

// Biased adds up to kMaxBiases biases to a row, a thread each, until undo.
struct Biased {
  float* row;
  Scored before = {-1, 0.f};

  DEVICE Biased(float* row, const Scored* biases, int count) : row(row) {
    static_assert(kMaxBiases <= kThreads, "a thread applies one bias");
    if (static_cast<int>(threadIdx.x) < count) {
      const Scored bias = biases[threadIdx.x];
      before = {bias.token, row[bias.token]};
      row[bias.token] += bias.value;
    }
    sync_block();
  }

  DEVICE void undo() const {
    sync_block();
    if (before.token >= 0) row[before.token] = before.value;
    sync_block();
  }
};
