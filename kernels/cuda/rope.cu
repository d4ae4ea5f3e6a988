// rope: normalise and rotate a step's queries in place, do the same to its keys, and
// append keys and values to the cache. In a step of decodes alone, decode.cu does that itself.
//
// Bound   Memory for many rows, latency for few.
// Layout  A row is [queries | keys | values]. The angles are worked out once a
//         step, not once a layer.
// Oracle  As for rope.cuh.
#include "rope.cuh"

struct Angles : Block<256> {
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
    const int i = threadIdx.x;
    if (i >= a.half) return;
    float sine, cosine;
    sincosf(static_cast<float>(a.rows[blockIdx.x].pos) * a.inv_freq[i], &sine, &cosine);
    float* out = a.out + int64_t{blockIdx.x} * 2 * a.half;
    out[i] = cosine * a.scale;
    out[a.half + i] = sine * a.scale;
  }
};
EXPORT_KERNEL(angles, Angles)

template <class T, int kDim>
struct RoPE : Block<128, 128 / kHeadLanes * sizeof(Fresh<kDim>), 1024 / kDim> {
  struct Args {
    Cache cache;
    Rotation rotation;
    Half* qkv;
    const Row* rows;
    int heads;
  };

  static DEVICE void run(const Args& a) {
    release_next();
    const Row row = a.rows[blockIdx.x];
    const int dim = a.cache.head_dim, kv_heads = a.cache.kv_heads, all_heads = a.heads + a.rotation.appends * 2 * kv_heads;
    const int index = (blockIdx.y * RoPE::kThreads + threadIdx.x) / kHeadLanes, kv_head = (index - a.heads) % kv_heads;
    Role role = index < a.heads ? Role::kQuery : index < a.heads + kv_heads ? Role::kKey : Role::kValue;
    if (row.slot < 0 || index >= all_heads) role = Role::kNone;
    Head<T, kDim> head(a.rotation, a.cache, role, kv_head);
    const int page = role >= Role::kKey ? a.cache.table(row.slot)[row.pos / kPageSize] : 0;
    await_previous();

    Half* in = a.qkv + (int64_t{blockIdx.x} * all_heads + index) * dim;
    Fresh<kDim>& fresh = shared_memory<Fresh<kDim>>()[threadIdx.x / kHeadLanes];
    head.load(in, blockIdx.x);
    head.store(fresh);
    sync_warp();
    if (role == Role::kQuery) {
      append<kHeadLanes>(reinterpret_cast<char*>(in), 0, fresh, dim, 2);
    } else if (role != Role::kNone) {
      char* rows = a.cache.keys(page, kv_head) + (role == Role::kValue) * a.cache.values_offset;
      append<kHeadLanes>(rows, row.pos % kPageSize, fresh, dim, a.rotation.rounding.largest ? 1 : 2);
    }
  }
};
EXPORT_KERNEL_16(rope_128, RoPE, 128)
EXPORT_KERNEL_16(rope_256, RoPE, 256)
EXPORT_KERNEL_16(rope_512, RoPE, 512)
