// The thread pool. A small model's step is some 200 phases of ten microseconds
// each, so the hand-over between phases decides its speed.
//
// Shares    Each thread owns a contiguous share of a phase's tasks, and claims
//           them from a cache line of its own. Then it takes from the others'.
// Barriers  A phase ends when its tasks have, not when every thread has arrived,
//           so a thread that is off its core delays nobody unless it is inside a
//           task. Whoever ends the last task announces the next phase.
// Waiting   A thread first fetches its share of the next weights, which keeps
//           memory busy across the barrier. Then it spins, yields and sleeps.
#include "pool.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// Cores fetch cache lines in pairs.
#define APART _Alignas(128)

enum {
  TASK_MASK = (1 << 24) - 1,
  SPIN_NS = 30 * 1000,     // covers the ragged end of a phase
  YIELD_NS = 1000 * 1000,  // covers the scheduler's work between steps
  FETCH_LIMIT = 192 << 10, // stays in the smallest L2 cache
  FETCH_BURST = 1 << 10,
};

typedef struct {
  // The serial number of the last phase claimed from, plus the tasks claimed.
  APART _Atomic uint64_t claimed;
  APART worker worker;
  const char *fetching;
  int64_t fetched;
  pool *pool;
  pthread_t thread;
} member;

struct pool {
  // A serial number above TASK_MASK, plus the number of tasks: none between steps.
  APART _Atomic uint64_t phase;
  op *current; // may be read only while holding a task
  _Atomic(const char *) ahead;
  _Atomic int64_t ahead_bytes;

  APART atomic_int unfinished;
  APART atomic_int sleepers;
  atomic_uint alarm;
  atomic_bool stopping;

  APART const kernel *kernels;
  op *end;
  int threads, started;
  member members[];
};

static int64_t now_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * INT64_C(1000000000) + t.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

// Starts the first op from `next` on that has tasks, or else ends the step.
static void announce(pool *p, uint64_t ended, op *next) {
  for (; next != p->end; next++) {
    // Its tasks follow from the routing, which is known only now.
    if (next->kind == GROUPED) next->tasks = p->kernels[GROUPED].count(next, p->threads);
    if (next->tasks > 0) break;
  }
  int tasks = 0;
  if (next != p->end) {
    tasks = next->tasks;
    p->current = next;
    atomic_store_explicit(&p->unfinished, tasks, memory_order_relaxed);
    atomic_store_explicit(&p->ahead, next->ahead, memory_order_relaxed);
    atomic_store_explicit(&p->ahead_bytes, next->ahead_bytes, memory_order_relaxed);
  }
  atomic_store(&p->phase, (ended | TASK_MASK) + 1 + tasks);
  if (atomic_load(&p->sleepers) > 0) {
    atomic_fetch_add(&p->alarm, 1);
    syscall(SYS_futex, &p->alarm, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
  }
}

// Returns an index into the owner's share, or -1 if none is left. A thread that
// comes after the phase has ended finds every share used up.
static int claim(member *owner, uint64_t serial, int size) {
  uint64_t seen = atomic_load_explicit(&owner->claimed, memory_order_relaxed);
  for (;;) {
    int64_t taken = (int64_t)(seen - serial);
    if (taken < 0) taken = 0;
    if (taken >= size) return -1;
    if (atomic_compare_exchange_weak(&owner->claimed, &seen, serial + taken + 1)) return (int)taken;
  }
}

static int share_start(const pool *p, int64_t tasks, int owner) {
  return (int)((tasks * owner + p->threads - 1) / p->threads);
}

static void work(pool *p, member *self, uint64_t phase) {
  int tasks = phase & TASK_MASK, owner = (int)(self - p->members);
  self->worker.task_streak = 0;
  for (int visited = 0; visited < p->threads; visited++) {
    int first = share_start(p, tasks, owner), size = share_start(p, tasks, owner + 1) - first;
    int finished = 0;
    for (int i; (i = claim(&p->members[owner], phase - tasks, size)) >= 0; finished++) {
      const op *o = p->current;
      // Weights have pushed the next op out of every cache since the last step.
      for (size_t at = 0; at < sizeof(op); at += 64) __builtin_prefetch((const char *)(o + 1) + at);
      p->kernels[o->kind].run(o, first + i, &self->worker);
      self->worker.task_streak++;
    }
    if (finished > 0 && atomic_fetch_sub(&p->unfinished, finished) == finished) {
      announce(p, phase, p->current + 1);
      return;
    }
    if (atomic_load_explicit(&p->phase, memory_order_relaxed) != phase) return;
    if (++owner == p->threads) owner = 0;
  }
}

// The hint may be stale or torn, which a prefetch forgives.
static void fetch_ahead(pool *p, member *self, uint64_t seen) {
  const char *weights = atomic_load_explicit(&p->ahead, memory_order_relaxed);
  int64_t share = atomic_load_explicit(&p->ahead_bytes, memory_order_relaxed) / p->threads;
  if (weights == NULL) return;
  if (weights != self->fetching) self->fetching = weights, self->fetched = 0;
  const char *mine = weights + share * (self - p->members);
  while (self->fetched < share && self->fetched < FETCH_LIMIT &&
         atomic_load_explicit(&p->phase, memory_order_relaxed) == seen) {
    for (int at = 0; at < FETCH_BURST; at += 64) __builtin_prefetch(mine + self->fetched + at, 0, 2);
    self->fetched += FETCH_BURST;
  }
}

static void sleep_through(pool *p, uint64_t seen) {
  unsigned alarm = atomic_load(&p->alarm);
  atomic_fetch_add(&p->sleepers, 1);
  if (atomic_load(&p->phase) == seen) syscall(SYS_futex, &p->alarm, FUTEX_WAIT_PRIVATE, alarm, NULL, NULL, 0);
  atomic_fetch_sub(&p->sleepers, 1);
}

static uint64_t await_phase(pool *p, member *self, uint64_t seen) {
  fetch_ahead(p, self, seen);
  for (int64_t since = 0;;) {
    for (int spin = 0; spin < 64; spin++) {
      uint64_t phase = atomic_load_explicit(&p->phase, memory_order_acquire);
      if (phase != seen) return phase;
      relax();
    }
    int64_t now = now_ns();
    if (since == 0) since = now;
    if (now - since > YIELD_NS) {
      sleep_through(p, seen);
    } else if (now - since > SPIN_NS) {
      sched_yield();
    }
  }
}

static void *serve(void *arg) {
  member *self = arg;
  pool *p = self->pool;
  pthread_setname_np(pthread_self(), "llmd-compute");
  for (uint64_t phase = 0;;) {
    phase = await_phase(p, self, phase);
    if (phase & TASK_MASK) {
      work(p, self, phase);
    } else if (atomic_load(&p->stopping)) {
      return NULL;
    }
  }
}

void llmd_pool_run(pool *p, op *ops, int count) {
  for (op *o = ops; o != ops + count; o++) {
    o->rows = o->sampled ? o->batch->query_count : o->batch->rows;
    o->threads = p->threads;
    if (o->kind != GROUPED) o->tasks = p->kernels[o->kind].count(o, p->threads);
  }
  p->end = ops + count;
  announce(p, atomic_load(&p->phase), ops);
  for (uint64_t phase = atomic_load(&p->phase); phase & TASK_MASK; phase = await_phase(p, p->members, phase)) {
    work(p, p->members, phase);
  }
}

pool *llmd_pool_start(const kernel *kernels, int threads, char *scratch, int64_t scratch_each) {
  size_t bytes = sizeof(pool) + threads * sizeof(member);
  pool *p = aligned_alloc(_Alignof(pool), bytes);
  if (p == NULL) return NULL;
  memset(p, 0, bytes);
  p->kernels = kernels;
  p->threads = threads;
  for (; p->started < threads; p->started++) {
    member *m = &p->members[p->started];
    m->pool = p;
    m->worker.scratch = (float *)(scratch + p->started * scratch_each);
    int failure = p->started == 0 ? 0 : pthread_create(&m->thread, NULL, serve, m);
    if (failure != 0) {
      llmd_pool_stop(p);
      errno = failure;
      return NULL;
    }
  }
  return p;
}

void llmd_pool_stop(pool *p) {
  atomic_store(&p->stopping, true);
  announce(p, atomic_load(&p->phase), p->end);
  for (int i = 1; i < p->started; i++) pthread_join(p->members[i].thread, NULL);
  free(p);
}
