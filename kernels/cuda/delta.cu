// delta: a layer of the gated delta rule, from its projections to its gated norm, and
// the sigmoid gate of the attention layers beside it.
//
// Bound   delta_step, for lone tokens, by the state's bytes. delta_prepare by memory, and
//         delta_scan by the latency of one piece after another.
// Layout  A row is [queries | keys | values | z | b | a]. A state has, for each value head,
//         S^T as [value][key] in fp32, then the last 3 inputs of its query, key and value.
//         Heads that share a key each keep those, so no two blocks share a byte of state.
// Work    A prompt is cut into pieces of up to 16 tokens that end where pages do, and so
//         where snapshots are taken. With g the running sum of log decays in a piece,
//             U = T (V - e^g K S)    O = e^g Q S + P U    S = e^g(last) S + K^T e^(g(last)-g) U
//         where P is Q K^T and T is (I + beta K K^T)^-1 beta, both causal and decayed.
//         delta_prepare finds Q, K, V, T and P for all pieces at once. delta_scan then walks
//         through a span with S in its accumulators: a warp owns 16 value columns, and works
//         on the transposes, so that each product's sums are the next one's left operand.
// Needs   Head sizes are multiples of 16, up to 128.
// Oracle  ref.DeltaRule and ref.SigmoidGate.
#include "common.cuh"

constexpr int kDim = 128, kPiece = 16, kTaps = 4, kPast = kTaps - 1, kNone = -1;
constexpr float kUnitEps = 1e-6f;
enum Section { kQuery, kKey, kValue, kSections };

struct Piece {
  int row, count;     // a count of 0 pads the list
  int before, after;  // the span's rows in other pieces
  int from, to;       // the span's states; from is kNone at position 0
  int snapshot;       // the state that gets a copy after this piece, or kNone
};

// Token is what delta_prepare makes of one row of one head, with zeros past the head's size.
// Its size is an odd multiple of 16 bytes, which spreads a tile's rows over all banks.
struct alignas(16) Token {
  Half of[kSections][kDim];
  Half solve[kPiece], scores[kPiece];  // its rows of T and P
  float decay, rest;                   // e^g and e^(g(last)-g)
};
static_assert(sizeof(Token) == 848, "choose.DeltaTokenBytes");
constexpr int kTokenVectors = sizeof(Token) / 16;

DEVICE float sigmoid(float x) { return fast_divide(1.f, 1.f + fast_exp2(-kLog2E * x)); }

struct DeltaArgs {
  Half* out;
  const Half* in;
  char* states;   // this layer's part of state 0
  Token* tokens;  // [value head][row]
  const Piece* pieces;
  const int* starts;  // the first piece of each span
  const float *conv, *decay, *step_bias, *norm;
  int64_t state_bytes;
  int rows, stride;
  int key_heads, value_heads, key_dim, value_dim, share, skew;
  float eps;

  DEVICE int width(int section) const { return section == kValue ? value_dim : key_dim; }
  DEVICE const Half* row(int index) const { return in + int64_t{index} * stride; }
  DEVICE int column(int section, int head) const {
    return section * key_heads * key_dim + (section == kValue ? head : (head + skew) / share % key_heads) * width(section);
  }
  DEVICE int z_column(int head) const { return column(kValue, value_heads + head); }
  DEVICE Half* output(int index, int head) const { return out + (int64_t{index} * value_heads + head) * value_dim; }

  DEVICE float* matrix(int state, int head) const {
    return reinterpret_cast<float*>(states + state * state_bytes + head * (4 * key_dim * value_dim + 2 * kPast * (2 * key_dim + value_dim)));
  }
  // past(..., i) is the input 3 - i positions back.
  DEVICE Half* past(int state, int head, int section, int i) const {
    return reinterpret_cast<Half*>(matrix(state, head) + key_dim * value_dim) + i * (2 * key_dim + value_dim) + section * key_dim;
  }

  // gates returns beta, and the log2 of the decay.
  template <class T>
  DEVICE float2 gates(int index, int head) const {
    const Half* b = row(index) + z_column(value_heads) + head;
    const float x = T::unpack(b[value_heads]).x + step_bias[head];
    return {sigmoid(T::unpack(*b).x), kLog2E * decay[head] * (x > 20.f ? x : log1pf(expf(x)))};
  }
};

DEVICE float convolve(float4 taps, float a, float b, float c, float d) {
  const float x = taps.x * a + taps.y * b + taps.z * c + taps.w * d;
  return x * sigmoid(x);
}

// Past is one thread's share of a head's earlier inputs: two neighbouring channels.
struct Past {
  int section, col;
  bool owned;
  uint32_t words[kPast] = {};

  DEVICE Past(const DeltaArgs& a, int state, int head) : section(threadIdx.x / (kDim / 2)), col(threadIdx.x % (kDim / 2) * 2) {
    owned = section < kSections && col < a.width(section);
    if (!owned || state == kNone) return;
#pragma unroll
    for (int i = 0; i < kPast; i++) words[i] = as<uint32_t>(a.past(state, head, section, i) + col);
  }
  DEVICE uint32_t input(const DeltaArgs& a, int row, int head) const { return as<uint32_t>(a.row(row) + a.column(section, head) + col); }
  DEVICE void push(uint32_t word) { words[0] = words[1], words[1] = words[2], words[2] = word; }
  DEVICE void save(const DeltaArgs& a, int state, int head) const {
    if (!owned) return;
#pragma unroll
    for (int i = 0; i < kPast; i++) as<uint32_t>(a.past(state, head, section, i) + col) = words[i];
  }
};

// gate_and_store has 16 lanes finish one token of a head, each with 8 of its values.
template <class T>
DEVICE void gate_and_store(const DeltaArgs& a, Half* out, const float* sums, const Half* z, const float (&scale)[8], bool live) {
  float o[8], gate[8];
  load8(o, sums);
  const float inverse = rsqrtf(reduce_lanes<16>(sum_squares(o), Sum{}) / a.value_dim + a.eps);
  if (!live) return;
  load8<T>(gate, z);
#pragma unroll
  for (int i = 0; i < 8; i++) o[i] = swiglu(gate[i], o[i] * inverse * scale[i]);
  store8<T>(out, o);
}

struct StepShared {
  float of[kSections][kDim], sums[kDim];
  Half z[kDim];
};

// A block takes one head of one token. 8 lanes own a row of S^T, which waits in registers
// while the product before it still runs: no other kernel of the step writes that state.
template <class T>
struct DeltaStep : Block<256, sizeof(StepShared), 2> {
  using Args = DeltaArgs;
  static constexpr int kRows = 4, kRuns = 4, kApart = 32;

  static DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

  template <class Visit>
  static DEVICE void each_run(const Args& a, float* matrix, float4 (&s)[kRows][kRuns], Visit visit) {
#pragma unroll
    for (int i = 0; i < kRows * kRuns; i++) {
      const int row = threadIdx.x / 8 + i / kRuns * kApart, col = threadIdx.x % 8 * 4 + i % kRuns * kApart;
      if (row < a.value_dim && col < a.key_dim) visit(s[i / kRuns][i % kRuns], as<float4>(matrix + row * a.key_dim + col));
    }
  }

  static DEVICE void run(const Args& a) {
    release_next();
    StepShared& shared = *shared_memory<StepShared>();
    const Piece piece = a.pieces[blockIdx.y];
    const int head = blockIdx.x, col = threadIdx.x % 16 * 8;
    if (piece.count == 0) return await_previous();

    float4 s[kRows][kRuns] = {}, taps[2] = {};
    if (piece.from != kNone) each_run(a, a.matrix(piece.from, head), s, [](float4& held, const float4& stored) { held = stored; });
    Past past(a, piece.from, head);
    if (past.owned) {
      const float* weights = a.conv + kTaps * (a.column(past.section, head) + past.col);
      taps[0] = as<float4>(weights), taps[1] = as<float4>(weights + kTaps);
    }
    const bool finishes = threadIdx.x < 16 && col < a.value_dim;
    float scale[8];
    if (finishes) load8(scale, a.norm + col);
    await_previous();

    const uint32_t input = past.owned ? past.input(a, piece.row, head) : 0;
    if (finishes) copy_async(shared.z + col, a.row(piece.row) + a.z_column(head) + col, true);
    commit_copies();
    const float2 gates = a.gates<T>(piece.row, head);
    if (past.section < kSections) {
      const float2 x[kTaps] = {T::unpack(past.words[0]), T::unpack(past.words[1]), T::unpack(past.words[2]), T::unpack(input)};
      as<float2>(&shared.of[past.section][past.col]) = {convolve(taps[0], x[0].x, x[1].x, x[2].x, x[3].x), convolve(taps[1], x[0].y, x[1].y, x[2].y, x[3].y)};
    }
    past.push(input);
    sync_block();

    float4 q[kRuns], k[kRuns];
    float qq = 0.f, kk = 0.f, qk = 0.f;
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
      const int at = threadIdx.x % 8 * 4 + run * kApart;
      q[run] = as<float4>(&shared.of[kQuery][at]), k[run] = as<float4>(&shared.of[kKey][at]);
      qq += dot(q[run], q[run]), kk += dot(k[run], k[run]), qk += dot(q[run], k[run]);
    }
    const float to_query = rsqrtf((reduce_lanes<8>(qq, Sum{}) + kUnitEps) * a.key_dim), to_key = rsqrtf(reduce_lanes<8>(kk, Sum{}) + kUnitEps);
    const float decay = fast_exp2(gates.y);
    qk = reduce_lanes<8>(qk, Sum{});
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      const int row = threadIdx.x / 8 + i * kApart;
      float ks = 0.f, qs = 0.f;
#pragma unroll
      for (int run = 0; run < kRuns; run++) ks += dot(k[run], s[i][run]), qs += dot(q[run], s[i][run]);
      const float u = gates.x * (shared.of[kValue][row] - decay * to_key * reduce_lanes<8>(ks, Sum{})) * to_key;
      const float o = to_query * (decay * reduce_lanes<8>(qs, Sum{}) + qk * u);
      if (threadIdx.x % 8 == 0) shared.sums[row] = o;
#pragma unroll
      for (int run = 0; run < kRuns; run++) {
        float4& v = s[i][run];
        v = {decay * v.x + u * k[run].x, decay * v.y + u * k[run].y, decay * v.z + u * k[run].z, decay * v.w + u * k[run].w};
      }
    }
    await_copies<0>();
    sync_block();
    if (warp_id() == 0) gate_and_store<T>(a, a.output(piece.row, head) + col, shared.sums + col, shared.z + col, scale, finishes);

    auto save = [&](int state) {
      each_run(a, a.matrix(state, head), s, [](const float4& held, float4& stored) { stored = held; });
      past.save(a, state, head);
    };
    save(piece.to);
    if (piece.snapshot != kNone) save(piece.snapshot);
  }
};
EXPORT_KERNEL_16(delta_step, DeltaStep)

// tile_row is the address that a lane gives load_tiles for 16 tokens of 16 columns. The tiles
// are tokens 0-7 at columns 0 and 8, then tokens 8-15 likewise.
DEVICE const Half* tile_row(const Half* first_token) {
  return first_token + (lane_id() / 16 * 8 + lane_id() % 8) * (sizeof(Token) / 2) + lane_id() / 8 % 2 * 8;
}

struct PrepareShared {
  Token tokens[kPiece];
  float lower[kPiece][kPiece], beta[kPiece], g[kPiece];
};

// A block takes one head of one piece, with a warp for each section.
template <class T>
struct DeltaPrepare : Block<32 * kSections, sizeof(PrepareShared), 5> {
  using Args = DeltaArgs;
  static constexpr int kEach = kPiece / 2;  // the tokens of 16 lanes

  static DEVICE void convolve_section(const Args& a, const Piece& piece, int head, Token* tokens) {
    const int section = warp_id(), col = lane_id() % 16 * 8, first = lane_id() / 16 * kEach, column = a.column(section, head) + col;
    const bool owned = col < a.width(section);
    float4 taps[8] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (owned) taps[i] = as<float4>(a.conv + kTaps * (column + i));
    }
    await_previous();

    uint4 inputs[kPast + kEach] = {};
#pragma unroll
    for (int i = 0; i < kPast + kEach; i++) {
      const int token = first + i - kPast, in_span = piece.before + token;
      if (!owned || token >= piece.count || (in_span < 0 && piece.from == kNone)) continue;
      inputs[i] = as<uint4>(in_span >= 0 ? a.row(piece.row + token) + column : a.past(piece.from, head, section, kPast + in_span) + col);
    }
    float x[kPast + kEach][8];
#pragma unroll
    for (int i = 0; i < kPast + kEach; i++) {
      load8<T>(x[i], reinterpret_cast<const Half*>(&inputs[i]));
      if (i < kPast) continue;
      float y[8];
#pragma unroll
      for (int j = 0; j < 8; j++) y[j] = convolve(taps[j], x[i - 3][j], x[i - 2][j], x[i - 1][j], x[i][j]);
      if (section != kValue) {
        const float unit = rsqrtf((reduce_lanes<16>(sum_squares(y), Sum{}) + kUnitEps) * (section == kQuery ? a.key_dim : 1));
#pragma unroll
        for (float& value : y) value *= unit;
      }
      store8<T>(&tokens[first + i - kPast].of[section][col], y);
    }
  }

  // Tokens past the piece's end neither decay the state nor write to it.
  static DEVICE void sum_gates(const Args& a, const Piece& piece, int head, PrepareShared& shared) {
    const int token = lane_id();
    const float2 gates = token < piece.count ? a.gates<T>(piece.row + token, head) : float2{0.f, 0.f};
    float g = gates.y;
#pragma unroll
    for (int back = 1; back < kPiece; back *= 2) {
      const float earlier = shuffle(g, token - back);
      if (token >= back) g += earlier;
    }
    const float last = shuffle(g, kPiece - 1);
    if (token >= kPiece) return;
    shared.beta[token] = gates.x, shared.g[token] = g;
    shared.tokens[token].decay = fast_exp2(g), shared.tokens[token].rest = fast_exp2(last - g);
  }

  // decayed_products visits (i, j, x_i . k_j e^(g_i - g_j)) for a section x, with 0 where j > i.
  template <class Visit>
  static DEVICE void decayed_products(const PrepareShared& shared, int section, Visit visit) {
    float sums[2][4] = {};
#pragma unroll
    for (int col = 0; col < kDim; col += 16) {
      uint32_t x[4], k[4];
      load_tiles(x, tile_row(&shared.tokens[0].of[section][col]));
      load_tiles(k, tile_row(&shared.tokens[0].of[kKey][col]));
      const uint32_t left[4] = {x[0], x[2], x[1], x[3]};
      T::mma(sums[0], left, k[0], k[1]);
      T::mma(sums[1], left, k[2], k[3]);
    }
#pragma unroll
    for (int n = 0; n < 8; n++) {
      const int i = lane_id() / 4 + n % 4 / 2 * 8, j = n / 4 * 8 + lane_id() % 4 * 2 + n % 2;
      visit(i, j, j <= i ? sums[n / 4][n % 4] * fast_exp2(shared.g[i] - shared.g[j]) : 0.f);
    }
  }

  // A lane finds one column of the inverse, by forward substitution in fp32.
  static DEVICE void solve(PrepareShared& shared) {
    decayed_products(shared, kKey, [&](int i, int j, float product) { shared.lower[i][j] = shared.beta[i] * product; });
    sync_warp();
    const int j = lane_id();
    if (j >= kPiece) return;
    float column[kPiece];
#pragma unroll
    for (int i = 0; i < kPiece; i++) {
      column[i] = i == j ? shared.beta[j] : 0.f;
#pragma unroll
      for (int m = 0; m < i; m++) column[i] -= shared.lower[i][m] * column[m];
      shared.tokens[i].solve[j] = narrow<T>(column[i]);
    }
  }

  static DEVICE void run(const Args& a) {
    release_next();
    PrepareShared& shared = *shared_memory<PrepareShared>();
    const Piece piece = a.pieces[blockIdx.y];
    const int head = blockIdx.x;
    convolve_section(a, piece, head, shared.tokens);
    if (warp_id() == kValue) sum_gates(a, piece, head, shared);
    sync_block();
    if (warp_id() == kKey) solve(shared);
    if (warp_id() == kQuery) decayed_products(shared, kQuery, [&](int i, int j, float product) { shared.tokens[i].scores[j] = narrow<T>(product); });
    sync_block();
    uint4* out = reinterpret_cast<uint4*>(a.tokens + int64_t{head} * a.rows + piece.row);
    for (int i = threadIdx.x; i < piece.count * kTokenVectors; i += kThreads) out[i] = reinterpret_cast<const uint4*>(shared.tokens)[i];
  }
};
EXPORT_KERNEL_16(delta_prepare, DeltaPrepare)

struct ScanShared {
  static constexpr int kStages = 4;  // enough to hide memory's latency behind the pieces before
  struct {
    Token tokens[kPiece];
    Half z[kPiece][kDim];
  } stages[kStages];
  float sums[2][kPiece][kDim + 4];
};

// A block takes one head of one span. A piece's norm runs beside the next piece's products.
template <class T>
struct DeltaScan : Block<256, sizeof(ScanShared)> {
  using Args = DeltaArgs;
  using State = float[kDim / 8][4];
  using Sums = float[2][4];  // 16 values by 16 tokens
  static constexpr int kStages = ScanShared::kStages;

  template <class Visit>
  static DEVICE void each_pair(const Args& a, float* matrix, State& s, Visit visit) {
    if (warp_id() * 16 >= a.value_dim) return;
#pragma unroll
    for (int i = 0; i < kDim / 4; i++) {
      const int row = warp_id() * 16 + lane_id() / 4 + i % 2 * 8, col = i / 2 * 8 + lane_id() % 4 * 2;
      if (col < a.key_dim) visit(&s[i / 2][i % 2 * 2], as<float2>(matrix + row * a.key_dim + col));
    }
  }

  static DEVICE void to_operand(uint32_t (&left)[4], const float (&low)[4], const float (&high)[4]) {
    left[0] = T::pack(low[0], low[1]), left[1] = T::pack(low[2], low[3]);
    left[2] = T::pack(high[0], high[1]), left[3] = T::pack(high[2], high[3]);
  }

  // add_product adds left times the transpose of 16 columns of the tokens.
  static DEVICE void add_product(Sums& sums, const uint32_t (&left)[4], const Half* first_token) {
    uint32_t right[4];
    load_tiles(right, tile_row(first_token));
    T::mma(sums[0], left, right[0], right[1]);
    T::mma(sums[1], left, right[2], right[3]);
  }

  static DEVICE int token_of(int n) { return n / 4 * 8 + lane_id() % 4 * 2 + n % 2; }

  static DEVICE void advance(State& s, const Token* tokens, int count, float (&out)[kPiece][kDim + 4]) {
    uint32_t left[4], v[4];
    Sums ks = {}, o = {}, u = {};
#pragma unroll
    for (int i = 0; i < kDim / 16; i++) {
      to_operand(left, s[2 * i], s[2 * i + 1]);
      add_product(ks, left, &tokens->of[kKey][16 * i]);
      add_product(o, left, &tokens->of[kQuery][16 * i]);
    }
    load_tiles_transposed(v, tile_row(&tokens->of[kValue][16 * warp_id()]));
#pragma unroll
    for (int n = 0; n < 8; n++) {
      const float decay = tokens[token_of(n)].decay;
      const float2 values = T::unpack(v[n / 2]);
      ks[n / 4][n % 4] = (n % 2 ? values.y : values.x) - decay * ks[n / 4][n % 4];
      o[n / 4][n % 4] *= decay;
    }
    to_operand(left, ks[0], ks[1]);
    add_product(u, left, tokens->solve);
    to_operand(left, u[0], u[1]);
    add_product(o, left, tokens->scores);

#pragma unroll
    for (int n = 0; n < 8; n++) u[n / 4][n % 4] *= tokens[token_of(n)].rest;
    to_operand(left, u[0], u[1]);
    const float decay = tokens[count - 1].decay;
#pragma unroll
    for (int i = 0; i < kDim / 16; i++) {
      uint32_t k[4];
      load_tiles_transposed(k, tile_row(&tokens->of[kKey][16 * i]));
#pragma unroll
      for (int n = 0; n < 8; n++) s[2 * i + n / 4][n % 4] *= decay;
      T::mma(s[2 * i], left, k[0], k[2]);
      T::mma(s[2 * i + 1], left, k[1], k[3]);
    }
#pragma unroll
    for (int n = 0; n < 8; n++) out[token_of(n)][16 * warp_id() + lane_id() / 4 + n % 4 / 2 * 8] = o[n / 4][n % 4];
  }

  static DEVICE void run(const Args& a) {
    release_next();
    ScanShared& shared = *shared_memory<ScanShared>();
    const Piece* pieces = a.pieces + a.starts[blockIdx.y];
    const Piece span = pieces[0];
    const int head = blockIdx.x, length = span.count + span.after, total = 1 + ceil_div(span.after, kPiece);
    const int token = threadIdx.x / 16, col = threadIdx.x % 16 * 8;  // this thread's share of a norm
    auto start_of = [&](int piece) { return piece ? min(length, span.count + (piece - 1) * kPiece) : 0; };

    State s = {};
    if (span.from != kNone) each_pair(a, a.matrix(span.from, head), s, [](float* held, const float2& stored) { held[0] = stored.x, held[1] = stored.y; });
    const Past past(a, span.from, head);
    float scale[8];
    if (col < a.value_dim) load8(scale, a.norm + col);
    const Token* tokens = a.tokens + int64_t{head} * a.rows + span.row;
    const Half* z = a.row(span.row) + a.z_column(head);
    await_previous();

    auto fetch = [&](int piece) {
      auto& stage = shared.stages[piece % kStages];
      const int first = start_of(piece), count = start_of(piece + 1) - first;
      if (count > 0) {
#pragma unroll
        for (int i = 0; i < kPiece * kTokenVectors; i += kThreads) {
          const int at = i + threadIdx.x;
          const bool valid = at < count * kTokenVectors;
          if (at < kPiece * kTokenVectors) copy_async(&as<uint4>(stage.tokens) + at, &as<uint4>(tokens + first) + (valid ? at : 0), valid);
        }
        if (token < count && col < a.value_dim) copy_async(&stage.z[token][col], z + int64_t{first + token} * a.stride + col, true);
      }
      commit_copies();
    };
    auto finish = [&](int piece) {
      const int row = start_of(piece) + token;
      gate_and_store<T>(a, a.output(span.row + row, head) + col, &shared.sums[piece % 2][token][col], &shared.stages[piece % kStages].z[token][col], scale,
                        row < start_of(piece + 1) && col < a.value_dim);
    };
    auto save = [&](int state, int done) {
      each_pair(a, a.matrix(state, head), s, [](const float* held, float2& stored) { stored = {held[0], held[1]}; });
      Past then = past;
      for (int row = max(0, done - kPast); row < done && past.owned; row++) then.push(past.input(a, span.row + row, head));
      then.save(a, state, head);
    };

    for (int piece = 0; piece < kStages - 1; piece++) fetch(piece);
    for (int piece = 0; piece < total; piece++) {
      const int snapshot = pieces[piece].snapshot;
      await_copies<kStages - 2>();
      sync_block();
      if (piece > 0) finish(piece - 1);
      fetch(piece + kStages - 1);
      advance(s, shared.stages[piece % kStages].tokens, start_of(piece + 1) - start_of(piece), shared.sums[piece % 2]);
      if (snapshot != kNone) save(snapshot, start_of(piece + 1));
    }
    sync_block();
    finish(total - 1);
    save(span.to, length);
  }
};
EXPORT_KERNEL_16(delta_scan, DeltaScan)

template <class T>
struct SigmoidGate : Block<256> {
  struct Args {
    Half* out;
    const Half *in, *by;
    int count;  // of runs of 8 values
  };

  static DEVICE void run(const Args& a) {
    release_next();
    await_previous();
    const int64_t run = blockIdx.x * kThreads + threadIdx.x;
    if (run >= a.count) return;
    float x[8], by[8];
    load8<T>(x, a.in + 8 * run);
    load8<T>(by, a.by + 8 * run);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] *= sigmoid(by[i]);
    store8<T>(a.out + 8 * run, x);
  }
};
EXPORT_KERNEL_16(sigmoid_gate, SigmoidGate)
