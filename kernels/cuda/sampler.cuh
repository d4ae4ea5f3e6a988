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

// Logits reads a row, with the penalties where it has counts.
struct Logits {
  const float* row;
  int vocab;
  const uint16_t* counts = nullptr;
  float repetition = 1.f, frequency = 0.f, presence = 0.f;

  template <bool kPenalised, class Visit>
  DEVICE void visit_range(int first, int end, int stride, Visit visit) const {
    constexpr int kAtOnce = 8;  // loads in flight
    for (int base = first; base < end; base += kAtOnce * stride) {
      float logits[kAtOnce];
      uint32_t seen[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) {
        const int token = min(base + i * stride, end - 1);
        logits[i] = row[token];
        seen[i] = kPenalised ? counts[token] : 0;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) {
        float logit = logits[i];
        if (seen[i]) logit = logit > 0.f ? logit / repetition : logit * repetition;
        if (seen[i] & kMaxCount) logit -= (seen[i] & kMaxCount) * frequency + presence;
        if (base + i * stride < end) visit(base + i * stride, logit);
      }
    }
  }

  template <class Visit>
  DEVICE void each(int first, int end, int stride, Visit visit) const {
    counts ? visit_range<true>(first, end, stride, visit) : visit_range<false>(first, end, stride, visit);
  }

  // each visits this thread's share of the whole row.
  template <class Visit>
  DEVICE void each(Visit visit) const {
    each(threadIdx.x, vocab, kThreads, visit);
  }

  DEVICE uint64_t best(bool& finite) const { return best(0, vocab, finite); }

  // best returns the rank of the best token in a range; `finite` hears of this thread's share.
  DEVICE uint64_t best(int first, int end, bool& finite) const {
    Scored top = {vocab, -kInfinity};
    float zero = 0.f;  // NaN once it has met an infinity or a NaN
    each(first + threadIdx.x, end, kThreads, [&](int token, float logit) {
      zero = fmaf(logit, 0.f, zero);
      if (logit > top.value) top = {token, logit};
    });
    finite = zero == 0.f;
    return across_block(rank_of(top.token, top.value), Max{});
  }
};

// Share is a goal for Weights::cut.
struct Share {
  float share;
  DEVICE uint64_t operator()(uint64_t total) const { return static_cast<uint64_t>(static_cast<double>(total) * share); }
};

// Weights gives each token a distance below the best, in 2^-26 of a halving,
// and from that its weight, in 2^-40 of the best's.
struct Weights {
  static constexpr float kPerHalving = 1 << 26;
  static constexpr uint32_t kFarthest = 40u << 26;

  Logits logits;
  float best, scale;
  uint32_t cutoff = kFarthest;  // the greatest distance kept

  static DEVICE Weights at(float temperature, const Logits& logits, float best) {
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
      const int share = ceil_div(end - first, kWarps), mine = first + warp_id() * share;
      uint64_t mass = 0;
      logits.each(mine + lane_id(), min(mine + share, end), 32, [&](int, float logit) {
        const uint32_t away = distance(logit);
        if (away >= nearest && away <= cutoff) mass += weight(away);
      });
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
