// The samplers that give a row to one block.
#include "sample.cuh"

EXPORT_KERNEL(sample, Sample)

// Steer is a draw that sample passed over, with what the host has added to it.
struct Steer {
  Query query;
  const uint32_t* allowed;  // a bit for each token; null for all
  const Scored* bias;
  int biases, index;
  float dynatemp_min, dynatemp_max, dynatemp_exponent, top_n_sigma, top_a, typical_p, xtc_threshold, unused;
};

// steer: sample, for the draws that have a mask or the rarer samplers. They have a
// kernel of their own so that the others pay nothing. It overwrites masked logits.
struct Steered : Block<kThreads, sizeof(Scratch)> {
  struct Args {
    Sample::Args sample;
    const Steer* steers;
  };
  static constexpr float kColdest = 1e-5f;

  // sum adds up term(logit) over the tokens that are not ruled out.
  template <class Term>
  static DEVICE float sum(const Logits& logits, Term term) {
    float total = 0.f;
    logits.each([&](int, float logit) { total += logit > -kInfinity ? term(logit) : 0.f; });
    return across_block(total, Sum{});
  }

  // sum_kept adds up term(distance, weight) over the tokens from `nearest` to the cut-off.
  template <class Term>
  static DEVICE float sum_kept(const Weights& w, uint32_t nearest, Term term) {
    return sum(w.logits, [&](float logit) {
      const uint32_t away = w.distance(logit);
      return away >= nearest && away <= w.cutoff ? term(away, fast_exp2(away * (-1.f / Weights::kPerHalving))) : 0.f;
    });
  }

  static DEVICE float total(const Weights& w, uint32_t nearest) {
    return sum_kept(w, nearest, [](uint32_t, float weight) { return weight; });
  }

  static DEVICE float mean_distance(const Weights& w, float total) {
    return sum_kept(w, 0, [](uint32_t away, float weight) { return away * weight; }) / total;
  }

  static DEVICE float dynamic_temperature(const Steer& s, const Logits& logits, float best, float count) {
    const Weights w = Weights::at(1.f, logits, best);
    const float all = total(w, 0), entropy = logf(all) + mean_distance(w, all) / (kLog2E * Weights::kPerHalving);
    const float share = powf(fmaxf(entropy, 0.f) / logf(fmaxf(count, 2.f)), s.dynatemp_exponent);
    const float temperature = s.dynatemp_min + (s.dynatemp_max - s.dynatemp_min) * share;
    return temperature >= kColdest ? temperature : 0.f;
  }

  static DEVICE float deviation(const Logits& logits, float count) {
    const float mean = sum(logits, [](float logit) { return logit; }) / count;
    return sqrtf(sum(logits, [&](float logit) { return (logit - mean) * (logit - mean); }) / count);
  }

  // A token's surprise differs from the entropy as its distance does from the mean one.
  static DEVICE uint32_t cut_atypical(Weights& w, float share) {
    const uint32_t cutoff = w.cutoff, mean = min(cutoff, static_cast<uint32_t>(mean_distance(w, total(w, 0))));
    const uint32_t radius = w.reach([&](uint32_t away) { return away > cutoff ? ~0u : away > mean ? away - mean : mean - away; },
                                    [](uint32_t away) { return Weights::weight(away); }, Share{share});
    w.cutoff = mean + min(radius, cutoff - mean);
    return mean - min(radius, mean);
  }

  // least_top_choice returns the distance of the least likely token that reaches the threshold, or `nearest`.
  static DEVICE uint32_t least_top_choice(const Weights& w, uint32_t nearest, float threshold) {
    const float enough = threshold * total(w, nearest);
    uint64_t farthest = nearest;
    w.logits.each([&](int, float logit) {
      const uint32_t away = w.distance(logit);
      if (away <= w.cutoff && fast_exp2(away * (-1.f / Weights::kPerHalving)) >= enough) farthest = Max{}(farthest, uint64_t{away});
    });
    return static_cast<uint32_t>(across_block(farthest, Max{}));
  }

  static DEVICE int choose(const Steer& s, const Logits& logits) {
    const Query& q = s.query;
    bool finite;
    const Scored best = ranked(logits.best(finite));
    const float count = s.dynatemp_max > 0.f || s.top_n_sigma > 0.f ? sum(logits, [](float) { return 1.f; }) : 0.f;
    const float temperature = s.dynatemp_max > 0.f ? dynamic_temperature(s, logits, best.value, count) : q.temperature;
    if (temperature == 0.f) return best.token;
    Weights w = Weights::at(temperature, logits, best.value);
    if (s.top_n_sigma > 0.f) w.cutoff = min(w.cutoff, w.distance(best.value - s.top_n_sigma * deviation(logits, count)));
    w.cut_top(q);
    if (s.top_a > 0.f) w.cut_below(fminf(s.top_a / total(w, 0), 1.f));
    w.cut_below(q.min_p);
    uint32_t nearest = s.typical_p > 0.f ? cut_atypical(w, s.typical_p) : 0;
    if (s.xtc_threshold > 0.f) nearest = least_top_choice(w, nearest, s.xtc_threshold);
    return w.draw(q.uniform, nearest);
  }

  static DEVICE void run(const Args& a) {
    await_previous();
    const Steer s = a.steers[blockIdx.x];
    Sample::answer(a.sample, s.query, s.index, [&](float* row, const Logits& logits, Scored) {
      for (int token = threadIdx.x; s.allowed && token < logits.vocab; token += kThreads) {
        if (!(s.allowed[token / 32] >> token % 32 & 1)) row[token] = -kInfinity;
      }
      sync_block();
      const Biased biased(row, s.bias, s.biases);
      const int token = choose(s, logits);
      biased.undo();
      return token;
    });
  }
};
EXPORT_KERNEL(steer, Steered)
