// survey: sample's draw for a long row, which several blocks share.
//
// Bound   Three passes over the row; for a few rows, the wait between kernels.
// Work    survey_best finds the best logit. survey_counts counts the tokens by their
//         distance below it, which confines the cut-off of top-k and top-p to a narrow
//         band. survey_draw weighs the tokens before the band and lists those inside;
//         its last block finds the cut-off in that list, and draws. The weights are
//         sample's integers, so the token is the same.
// Limits  One block does sample's work for a row that has biases or an infinity, or
//         more than kMostListed tokens in the band, and for logprobs.
// Oracle  ref.Sample.
#include "sample.cuh"

constexpr int kMostSlices = kThreads / kWarps, kMostListed = 4096;
constexpr int kBinShift = 20;  // 64 bins to a halving; tokens past the last bin go uncounted
constexpr uint64_t kNotFinite = ~uint64_t{0};

struct List {
  int tokens[kMostListed];
  float logits[kMostListed];
};

struct alignas(1024) Survey {
  List list;
  uint32_t counts[kBins];
  uint64_t parts[kThreads];  // what each warp's tokens before the band weigh
  uint64_t best[kMostSlices], mass[kMostSlices];
  uint32_t listed, arrivals;
};
static_assert(sizeof(Survey) == 49 << 10, "choose.SurveyBytes");

struct SurveyArgs {
  Sample::Args sample;
  Survey* surveys;
  int slices, part;  // a warp has `part` tokens in a row
};

// Slice is a block's share of a row.
struct Slice {
  const Query q;
  Survey& survey;
  const Logits logits;
  const int first, end;

  DEVICE explicit Slice(const SurveyArgs& a)
      : q(a.sample.queries[blockIdx.y]), survey(a.surveys[blockIdx.y]),
        logits(Sample::penalised(a.sample, q, a.sample.logits + int64_t{blockIdx.y} * a.sample.stride)),
        first(blockIdx.x * kWarps * a.part), end(min(first + kWarps * a.part, a.sample.vocab)) {
    await_previous();
    release_next();
  }

  DEVICE bool surveyed() const { return q.slot >= 0 && q.target < 0 && !q.biases; }
  DEVICE bool cuts() const { return q.temperature != 0.f && (q.top_k > 0 || q.top_p < 1.f); }
  DEVICE uint64_t best(int slices) const { return reduce_lanes<32>(survey.best[min(lane_id(), slices - 1)], Max{}); }
};

struct SurveyBest : Block<kThreads, sizeof(Scratch), 2> {
  using Args = SurveyArgs;

  static DEVICE void run(const Args& a) {
    const Slice s(a);
    if (!s.surveyed()) return;
    if (blockIdx.x == 0) as<uint2>(&s.survey.counts[2 * threadIdx.x]) = {}, s.survey.listed = s.survey.arrivals = 0;
    bool finite;
    const uint64_t best = s.logits.best(s.first, s.end, finite), marked = across_block(finite ? best : kNotFinite, Max{});
    if (threadIdx.x == 0) s.survey.best[blockIdx.x] = marked;
  }
};
EXPORT_KERNEL(survey_best, SurveyBest)

struct SurveyCounts : Block<kThreads, sizeof(Scratch)> {
  using Args = SurveyArgs;

  static DEVICE void run(const Args& a) {
    const Slice s(a);
    if (!s.surveyed() || !s.cuts()) return;
    const Weights w = Weights::at(s.q.temperature, s.logits, ranked(s.best(a.slices)).value);
    uint32_t* const counts = scratch().low;
    Histogram::clear();
    s.logits.stream(s.first, s.end, threadIdx.x, kThreads, [&](int, float logit) {
      const uint32_t bin = w.distance(logit) >> kBinShift;
      if (bin < kBins) atomic_add(&counts[bin], 1);
    });
    sync_block();
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
      if (counts[bin]) atomic_add(&s.survey.counts[bin], counts[bin]);
    }
  }
};
EXPORT_KERNEL(survey_counts, SurveyCounts)

// Band holds the distances from `near` up to, but without, `far`.
struct Band {
  uint32_t near, far;
};

struct DrawScratch {
  Scratch scratch;
  List list;
  uint32_t listed, list_at, arrival;
};

struct SurveyDraw : Block<kThreads, sizeof(DrawScratch)> {
  using Args = SurveyArgs;
  static constexpr int kUndecided = -1;

  static DEVICE DrawScratch& shared() { return *shared_memory<DrawScratch>(); }
  static DEVICE uint32_t edge(uint32_t bins) { return bins < kBins ? bins << kBinShift : Weights::kFarthest + 1; }

  // Top-p takes its share of what top-k keeps, so with top-k the band starts at the best.
  static DEVICE Band band_of(const Query& q, const Survey& survey) {
    const uint2 counts = as<uint2>(&survey.counts[2 * threadIdx.x]);
    if (q.top_k > 0) {
      uint32_t all;
      const uint32_t one = sum_before_in_block(counts.x + counts.y, all) + counts.x, k = q.top_k;
      return {0, edge(across_block((one < k) + (one + counts.y < k), Sum{}) + 1)};
    }
    // A token weighs within kSlack of its bin's edge. The band spans what that leaves open.
    constexpr float kPerBin = 1.f / (1 << (26 - kBinShift)), kSlack = 1.012f;
    const float first = counts.x * fast_exp2(2 * threadIdx.x * -kPerBin), second = counts.y * fast_exp2((2 * threadIdx.x + 1) * -kPerBin);
    float all;
    const float one = sum_before_in_block(first + second, all) + first, both = one + second;
    auto short_bins = [&](float slack) {
      auto falls_short = [&](float kept) { return kept * slack * (1.f - q.top_p) < q.top_p * (all - kept); };
      return uint32_t{falls_short(one)} + falls_short(both);
    };
    const uint32_t bins = across_block(short_bins(kSlack) | short_bins(1.f / kSlack) << 16, Sum{});
    return {edge(bins & 0xffff), edge((bins >> 16) + 1)};
  }

  static DEVICE void weigh(const Args& a, const Slice& s, const Weights& w, Band band) {
    DrawScratch& own = shared();
    if (threadIdx.x == 0) own.listed = 0;
    sync_block();
    uint64_t kept = 0, all = 0;
    const int first = s.first + warp_id() * a.part;
    s.logits.stream(first, min(first + a.part, s.end), lane_id(), 32, [&](int token, float logit) {
      const uint32_t away = w.distance(logit);
      const uint64_t weight = Weights::weight(away);
      all += weight, kept += away < band.near ? weight : 0;
      if (away - band.near >= band.far - band.near) return;
      const uint32_t at = atomic_add(&own.listed, 1);
      if (at < kMostListed) own.list.tokens[at] = token, own.list.logits[at] = logit;
    });
    kept = reduce_lanes<32>(kept, Sum{}), all = across_block(all, Sum{});
    if (lane_id() == 0) s.survey.parts[blockIdx.x * kWarps + warp_id()] = kept;
    if (threadIdx.x == 0) s.survey.mass[blockIdx.x] = all, own.list_at = atomic_add(&s.survey.listed, own.listed);
    sync_block();
    for (uint32_t i = threadIdx.x; i < own.listed && own.list_at + i < kMostListed; i += kThreads) {
      s.survey.list.tokens[own.list_at + i] = own.list.tokens[i], s.survey.list.logits[own.list_at + i] = own.list.logits[i];
    }
  }

  // cut_listed finds the cut-off, and reports whether it lies in the band.
  static DEVICE bool cut_listed(const Query& q, FewWeights& listed, Band band, uint64_t before, uint64_t all) {
    listed.cutoff = band.far - 1;
    if (q.top_k > 0) return listed.cut_top(q), true;
    const uint64_t wanted = Max{}(Share{q.top_p}(all), uint64_t{1});
    bool inside = false;
    listed.cutoff = listed.reach([](uint32_t away) { return away; }, [](uint32_t away) { return Weights::weight(away); }, [&](uint64_t in_band) {
      inside = before < wanted && wanted <= before + in_band;
      return wanted - before;
    }, band.near);
    return inside;
  }

  static DEVICE int draw(const Args& a, const Slice& s, Weights w, Band band) {
    List& list = shared().list;
    const uint32_t count = load_fresh(&s.survey.listed);
    const uint64_t part = static_cast<int>(threadIdx.x) < a.slices * kWarps ? load_fresh(&s.survey.parts[threadIdx.x]) : 0;
    const uint64_t mass = lane_id() < a.slices ? load_fresh(&s.survey.mass[lane_id()]) : 0;
    if (count > kMostListed) return kUndecided;
    for (uint32_t i = threadIdx.x; i < count; i += kThreads) {
      list.tokens[i] = load_fresh(&s.survey.list.tokens[i]), list.logits[i] = load_fresh(&s.survey.list.logits[i]);
    }
    FewWeights listed = {{{list.logits, static_cast<int>(count)}}, w.best, w.scale};
    if (band.near < band.far) {
      if (!cut_listed(s.q, listed, band, across_block(part, Sum{}), reduce_lanes<32>(mass, Sum{}))) return kUndecided;
      w.cutoff = min(w.cutoff, listed.cutoff);
    }

    Histogram::clear();
    Histogram::add(threadIdx.x, part);
    listed.logits.each([&](int i, float logit) {
      if (w.distance(logit) <= w.cutoff) Histogram::add(list.tokens[i] / a.part, Weights::weight(w.distance(logit)));
    });
    uint64_t rest;
    const int first = a.part * Histogram::find([&](uint64_t total) { return Weights::point_in(total, s.q.uniform) + 1; }, rest);
    return FewWeights{{w.logits}, w.best, w.scale, w.cutoff}.token_at(first, min(first + a.part, a.sample.vocab), 0, [&](uint64_t) { return rest - 1; });
  }

  static DEVICE void run(const Args& a) {
    const Slice s(a);
    if (s.q.slot < 0) return;
    const uint64_t best = s.surveyed() ? s.best(a.slices) : kNotFinite;
    int token = best == kNotFinite ? kUndecided : ranked(best).token;
    if (token != kUndecided && s.q.temperature != 0.f) {
      Weights w = Weights::at(s.q.temperature, s.logits, ranked(best).value);
      w.cut_below(s.q.min_p);
      Band band = {w.cutoff + 1, w.cutoff + 1};
      if (s.cuts()) {
        const Band open = band_of(s.q, s.survey);
        if (open.near <= w.cutoff) band = open;
      }
      weigh(a, s, w, band);
      if (!arrives_last(&s.survey.arrivals, a.slices, &shared().arrival)) return;
      token = draw(a, s, w, band);
    } else if (blockIdx.x != 0) {
      return;
    }

    if (token == kUndecided || s.q.top >= 0) {
      Sample::answer(a.sample, s.q, blockIdx.y, [&](float*, const Logits& logits, Scored raw_best) {
        return token == kUndecided ? Sample::choose(s.q, logits, raw_best) : token;
      });
    } else if (threadIdx.x == 0) {
      Sample::conclude(a.sample, s.q, blockIdx.y, {token, 0.f}, true);
    }
  }
};
EXPORT_KERNEL(survey_draw, SurveyDraw)
