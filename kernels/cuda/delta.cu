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
//         through a span with S in its accumulators: a warp owns 32 value columns, and works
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
  int snapshot;                        // its piece's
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
};

// Gates is made before await_previous, so that its weights arrive meanwhile.
struct Gates {
  float decay, step_bias;
  const Half* b;

  DEVICE Gates(const DeltaArgs& a, int row, int head) : decay(a.decay[head]), step_bias(a.step_bias[head]), b(a.row(row) + a.z_column(a.value_heads) + head) {}

  // read returns beta, and the log2 of the decay.
  template <class T>
  DEVICE float2 read(const DeltaArgs& a) const {
    const float x = T::unpack(b[a.value_heads]).x + step_bias;
    return {sigmoid(T::unpack(*b).x), kLog2E * decay * (x > 20.f ? x : log1pf(expf(x)))};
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

// gated_norm has 16 lanes finish one token of a head, each with 8 of its values.
template <class T>
DEVICE uint4 gated_norm(const DeltaArgs& a, const float* sums, const Half* z, const float (&scale)[8]) {
  float o[8], gate[8];
  load8(o, sums);
  load8<T>(gate, z);
  const float inverse = rsqrtf(fast_divide(reduce_lanes<16>(sum_squares(o), Sum{}), a.value_dim) + a.eps);
#pragma unroll
  for (int i = 0; i < 8; i++) o[i] = swiglu(gate[i], o[i] * scale[i]) * inverse;
  return narrow8<T>(o);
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
    float scale[8] = {};
    if (finishes) load8(scale, a.norm + col);
    const Gates inputs(a, piece.row, head);
    await_previous();

    const uint32_t input = past.owned ? past.input(a, piece.row, head) : 0;
    if (finishes) copy_async(shared.z + col, a.row(piece.row) + a.z_column(head) + col, true);
    commit_copies();
    const float2 gates = inputs.read<T>(a);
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
    auto save = [&](int state) {
      each_run(a, a.matrix(state, head), s, [](const float4& held, float4& stored) { stored = held; });
      past.save(a, state, head);
    };
    save(piece.to);
    await_copies<0>();
    sync_block();
    if (warp_id() == 0) {
      const uint4 result = gated_norm<T>(a, shared.sums + col, shared.z + col, scale);
      if (finishes) as<uint4>(a.output(piece.row, head) + col) = result;
    }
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

  // Lanes past the head's size have taps of zero, and tokens past the piece's end repeat its last, so that little branches.
  static DEVICE void convolve_section(const Args& a, const Piece& piece, int head, Token* tokens) {
    const int section = warp_id(), own = lane_id() % 16 * 8, first = lane_id() / 16 * kEach;
    const int col = own < a.width(section) ? own : 0, column = a.column(section, head) + col;
    float4 taps[8] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (own == col) taps[i] = as<float4>(a.conv + kTaps * (column + i));
    }
    const Half* in = a.row(piece.row) + column;
    await_previous();

    uint4 inputs[kPast + kEach] = {};
#pragma unroll
    for (int i = 0; i < kPast + kEach; i++) {
      const int token = min(first + i - kPast, piece.count - 1), in_span = piece.before + token;
      if (i >= kPast || in_span >= 0) {
        inputs[i] = as<uint4>(in + token * a.stride);
      } else if (piece.from != kNone) {
        inputs[i] = as<uint4>(a.past(piece.from, head, section, kPast + in_span) + col);
      }
    }
    const float shrink = section == kQuery ? a.key_dim : 1;
    float x[kPast + kEach][8];
#pragma unroll
    for (int i = 0; i < kPast + kEach; i++) {
      load8<T>(x[i], reinterpret_cast<const Half*>(&inputs[i]));
      if (i < kPast) continue;
      float y[8];
#pragma unroll
      for (int j = 0; j < 8; j++) y[j] = convolve(taps[j], x[i - 3][j], x[i - 2][j], x[i - 1][j], x[i][j]);
      const float unit = rsqrtf((reduce_lanes<16>(sum_squares(y), Sum{}) + kUnitEps) * shrink);
#pragma unroll
      for (float& value : y) value *= section == kValue ? 1.f : unit;
      store8<T>(&tokens[first + i - kPast].of[section][own], y);
    }
  }

  // Tokens past the piece's end neither decay the state nor write to it.
  static DEVICE void sum_gates(const Args& a, const Piece& piece, const Gates& inputs, PrepareShared& shared) {
    const int token = lane_id();
    const float2 gates = token < piece.count ? inputs.read<T>(a) : float2{0.f, 0.f};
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
    shared.tokens[token].snapshot = piece.snapshot;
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
    const Gates inputs(a, piece.row + lane_id(), head);
    convolve_section(a, piece, head, shared.tokens);
    if (warp_id() == kValue) sum_gates(a, piece, inputs, shared);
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

// A block takes one head of one span. Four warps multiply, and the other four fetch later pieces
// and finish the one before: with all warps taking turns at both, a piece took far longer.
template <class T>
struct DeltaScan : Block<256, sizeof(ScanShared)> {
  using Args = DeltaArgs;
  static constexpr int kStages = ScanShared::kStages, kTiles = 2, kMultipliers = kDim / 16 / kTiles, kHelpers = kThreads - 32 * kMultipliers;
  using State = float[kTiles][kDim / 8][4];
  using Sums = float[kTiles][2][4];  // tiles of 16 values by 16 tokens
  using Operand = uint32_t[kTiles][4];

  static DEVICE int value_of(int tile) { return (warp_id() * kTiles + tile) * 16; }
  static DEVICE int token_of(int n) { return n / 4 * 8 + lane_id() % 4 * 2 + n % 2; }

  template <class Visit>
  static DEVICE void each_pair(const Args& a, float* matrix, State& s, Visit visit) {
#pragma unroll
    for (int tile = 0; tile < kTiles; tile++) {
      const int keys = value_of(tile) < a.value_dim ? a.key_dim : 0;
      float* first = matrix + (value_of(tile) + lane_id() / 4) * a.key_dim + lane_id() % 4 * 2;
      float* rows[2] = {first, first + 8 * a.key_dim};
#pragma unroll
      for (int i = 0; i < kDim / 4; i++) {
        if (i / 4 * 16 < keys) visit(&s[tile][i / 2][i % 2 * 2], as<float2>(rows[i % 2] + i / 2 * 8));
      }
    }
  }

  // to_operand rounds 16 columns of sums, from the pair of 8 that is given.
  template <int kColumns>
  static DEVICE void to_operand(Operand& left, const float (&sums)[kTiles][kColumns][4], int pair = 0) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; i++) {
      const float* two = &sums[i / 4][2 * pair + i % 4 / 2][i % 2 * 2];
      left[i / 4][i % 4] = T::pack(two[0], two[1]);
    }
  }

  // add_product adds left times the transpose of 16 columns of the tokens.
  static DEVICE void add_product(Sums& sums, const Operand& left, const Half* first_token) {
    uint32_t right[4];
    load_tiles(right, tile_row(first_token));
#pragma unroll
    for (int i = 0; i < 2 * kTiles; i++) T::mma(sums[i / 2][i % 2], left[i / 2], right[i % 2 * 2], right[i % 2 * 2 + 1]);
  }

  static DEVICE void advance(State& s, const Token* tokens, int count, float (&out)[kPiece][kDim + 4]) {
    Operand left, v;
    Sums ks = {}, o = {}, u = {};
    float2 decays[8];
#pragma unroll
    for (int n = 0; n < 8; n++) decays[n] = as<float2>(&tokens[token_of(n)].decay);
    const float decay = tokens[count - 1].decay;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile++) load_tiles_transposed(v[tile], tile_row(&tokens->of[kValue][value_of(tile)]));
#pragma unroll
    for (int i = 0; i < kDim / 16; i++) {
      to_operand(left, s, i);
      add_product(ks, left, &tokens->of[kKey][16 * i]);
      add_product(o, left, &tokens->of[kQuery][16 * i]);
#pragma unroll
      for (int n = 0; n < 8 * kTiles; n++) s[n / 8][2 * i + n % 8 / 4][n % 4] *= decay;
    }
#pragma unroll
    for (int i = 0; i < 8 * kTiles; i++) {
      const int tile = i / 8, n = i % 8;
      const float2 values = T::unpack(v[tile][n / 2]);
      ks[tile][n / 4][n % 4] = (n % 2 ? values.y : values.x) - decays[n].x * ks[tile][n / 4][n % 4];
      o[tile][n / 4][n % 4] *= decays[n].x;
    }
    to_operand(left, ks);
    add_product(u, left, tokens->solve);
    to_operand(left, u);
    add_product(o, left, tokens->scores);

#pragma unroll
    for (int i = 0; i < 8 * kTiles; i++) u[i / 8][i % 8 / 4][i % 4] *= decays[i % 8].y;
    to_operand(left, u);
#pragma unroll
    for (int i = 0; i < kDim / 16; i++) {
      uint32_t k[4];
      load_tiles_transposed(k, tile_row(&tokens->of[kKey][16 * i]));
#pragma unroll
      for (int n = 0; n < 2 * kTiles; n++) T::mma(s[n / 2][2 * i + n % 2], left[n / 2], k[n % 2], k[n % 2 + 2]);
    }
#pragma unroll
    for (int i = 0; i < 8 * kTiles; i++) out[token_of(i % 8)][value_of(i / 8) + lane_id() / 4 + i % 4 / 2 * 8] = o[i / 8][i % 8 / 4][i % 4];
  }

  // Walk is a block's span. The two kinds of warp meet before each piece, and after the last.
  struct Walk {
    const Args& a;
    const Piece span;
    const int head;
    ScanShared& shared;

    DEVICE int pieces() const { return 1 + ceil_div(span.after, kPiece); }
    DEVICE int start_of(int piece) const { return min(max(0, span.count + (piece - 1) * kPiece), span.count + span.after); }
    DEVICE int count_of(int piece) const { return start_of(piece + 1) - start_of(piece); }
    DEVICE auto& stage(unsigned piece) const { return shared.stages[piece % kStages]; }

    // A span shorter than the convolution keeps some of the inputs before it.
    DEVICE void save_past(int state, int rows) const {
      Past past(a, rows < kPast ? span.from : kNone, head);
      for (int row = max(0, rows - kPast); row < rows && past.owned; row++) past.push(past.input(a, span.row + row, head));
      past.save(a, state, head);
    }

    DEVICE void multiply() const {
      State s = {};
      if (span.from != kNone) each_pair(a, a.matrix(span.from, head), s, [](float* held, const float2& stored) { held[0] = stored.x, held[1] = stored.y; });
      await_previous();
      for (int piece = 0; piece <= pieces(); piece++) {
        sync_block();
        int state = span.to;
        if (piece < pieces()) {
          state = stage(piece).tokens->snapshot;
          advance(s, stage(piece).tokens, count_of(piece), shared.sums[piece % 2]);
        }
        if (state == kNone) continue;
        each_pair(a, a.matrix(state, head), s, [](const float* held, float2& stored) { stored = {held[0], held[1]}; });
        save_past(state, start_of(piece + 1));
      }
    }

    // 16 helpers share a token's z and its norm, and each reads only the z that it has fetched.
    DEVICE void help() const {
      const int helper = threadIdx.x % kHelpers, token = helper / 16, col = helper % 16 * 8;
      const bool owns = col < a.value_dim;
      const uint4* tokens = &as<uint4>(a.tokens + int64_t{head} * a.rows + span.row) + helper;
      const Half* z = a.row(span.row + token) + a.z_column(head) + col;
      auto fetch = [&](int piece) {
        const int first = start_of(piece), count = count_of(piece);
#pragma unroll
        for (int i = 0; i < kPiece * kTokenVectors; i += kHelpers) {
          if (i + kHelpers > kPiece * kTokenVectors && helper >= kPiece * kTokenVectors - i) break;
          copy_async(&as<uint4>(stage(piece).tokens) + helper + i, tokens + first * kTokenVectors + i, helper + i < count * kTokenVectors);
        }
#pragma unroll
        for (int i = 0; i < kPiece; i += kHelpers / 16) {
          copy_async(&stage(piece).z[token + i][col], z + int64_t{first + i} * a.stride, owns && token + i < count);
        }
        commit_copies();
      };
      float scale[8] = {};
      if (owns) load8(scale, a.norm + col);
      await_previous();

      for (int piece = 0; piece < kStages - 1; piece++) fetch(piece);
      for (int piece = 0; piece <= pieces(); piece++) {
        await_copies<kStages - 2>();
        sync_block();
        const int state = piece < pieces() ? stage(piece).tokens->snapshot : span.to;
        if (const int done = piece - 1; done >= 0) {
          uint4 results[2];
#pragma unroll
          for (int i = 0; i < 2; i++) results[i] = gated_norm<T>(a, &shared.sums[done % 2][token + 8 * i][col], &stage(done).z[token + 8 * i][col], scale);
#pragma unroll
          for (int i = 0; i < 2; i++) {
            if (owns && token + 8 * i < count_of(done)) as<uint4>(a.output(span.row + start_of(done) + token + 8 * i, head) + col) = results[i];
          }
        }
        fetch(piece + kStages - 1);
        if (state != kNone) save_past(state, start_of(piece + 1));
      }
      await_copies<0>();
    }
  };

  static DEVICE void run(const Args& a) {
    release_next();
    const Walk walk = {a, a.pieces[a.starts[blockIdx.y]], static_cast<int>(blockIdx.x), *shared_memory<ScanShared>()};
    shuffle(warp_id(), 0) < kMultipliers ? walk.multiply() : walk.help();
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
