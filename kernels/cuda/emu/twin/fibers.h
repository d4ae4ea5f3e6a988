// Runs a grid on one CPU thread, with a fiber for each CUDA thread. A warp runs
// as far ahead of the others as barriers allow, which exposes a missing one.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace emu {

// Jump is a place to resume. The compiler's own setjmp skips the signal mask,
// which costs swapcontext a system call on each of millions of switches.
struct Jump {
#ifdef __x86_64__
  void* registers[5];
  [[noreturn]] __attribute__((noinline)) void resume() { __builtin_longjmp(registers, 1); }
  __attribute__((noinline)) void switch_to(Jump& other) {
    if (!__builtin_setjmp(registers)) other.resume();
  }
  __attribute__((noinline)) void start(ucontext_t& fiber) {
    if (!__builtin_setjmp(registers)) setcontext(&fiber);
  }
#else
  ucontext_t context;
  void switch_to(Jump& other) { swapcontext(&context, &other.context); }
  void start(ucontext_t& fiber) { swapcontext(&context, &fiber); }
#endif
};

using WarpOp = void (*)(void* const* lanes);
enum class State { kReady, kAtWarpOp, kAtBarrier, kPolling, kAtGrid, kDone };

struct Copy {
  void* to;
  const void* from;
  int group;
};

struct Fiber {
  Jump jump;
  State state;
  WarpOp op;
  void* operands;
  std::vector<Copy> copies;
  int commits;
};

struct Index {
  unsigned x, y;
};

constexpr int kMaxThreads = 1024, kStackBytes = 64 << 10, kSharedRoom = 256 << 10, kSMs = 8;

static Index threadIdx, blockIdx;
static char* shared;
static Fiber *fibers, *current;
static Jump scheduler;
static const char* kernel_name;
static void (*kernel)(const void*);
static const void* kernel_args;
static bool progressed, grid_progressed;  // whether any thread has got further in this pass over the block, or the grid

[[noreturn]] static void fail(const char* why) {
  fprintf(stderr, "%s, block (%u, %u), thread %u: %s\n", kernel_name, blockIdx.x, blockIdx.y, threadIdx.x, why);
  abort();
}

static void pause_as(State state) {
  current->state = state;
  current->jump.switch_to(scheduler);
}

static inline void wait_for_block() { pause_as(State::kAtBarrier); }

template <class Condition>
static inline void wait_until(Condition holds) {
  while (!holds()) pause_as(State::kPolling);
  progressed = true;
}

template <class Condition>
static inline void wait_for_other_blocks(Condition holds) {
  while (!holds()) pause_as(State::kAtGrid);
  grid_progressed = true;
}

static inline void wait_for_warp(void* operands, WarpOp op) {
  current->op = op;
  current->operands = operands;
  pause_as(State::kAtWarpOp);
}

static char* map(size_t bytes) {
  void* at = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (at == MAP_FAILED) fail("out of memory");
  return static_cast<char*>(at);
}

static void start_fiber(char* stacks, int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + thread * (kStackBytes + 64);  // staggered, to spare the L1 cache's sets
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, [] {
    for (;;) {
      pause_as(State::kDone);
      kernel(kernel_args);
    }
  }, 0);
  current = &fibers[thread];
  scheduler.start(context);
}

// run_warp returns when all lanes are at a barrier or done, or one waits for another warp.
static void run_warp(int first) {
  for (;;) {
    void* operands[32];
    int waiting = 0, polling = 0;
    for (int lane = 0; lane < 32; lane++) {
      threadIdx.x = first + lane;
      current = &fibers[first + lane];
      if (current->state == State::kReady) scheduler.switch_to(current->jump);
      operands[lane] = current->operands;
      waiting += current->state == State::kAtWarpOp;
      polling += current->state == State::kPolling || current->state == State::kAtGrid;
    }
    if (waiting == 0 || polling > 0) return;
    if (waiting != 32) fail("only some lanes reached a warp operation");
    for (int lane = 0; lane < 32; lane++) {
      fibers[first + lane].state = State::kReady;
      if (fibers[first + lane].op != fibers[first].op) fail("lanes are at different warp operations");
    }
    fibers[first].op(operands);
  }
}

static bool any_fiber(int threads, State state) {
  return std::any_of(fibers, fibers + threads, [=](const Fiber& f) { return f.state == state; });
}

// run_block returns whether the block is done. If not, it waits for other blocks.
static bool run_block(int threads) {
  progressed = true;
  for (bool more = true; std::exchange(more, false);) {
    for (int first = 0; first < threads; first += 32) run_warp(first);
    if (any_fiber(threads, State::kAtGrid)) return false;
    const bool polling = any_fiber(threads, State::kPolling);
    if (!std::exchange(progressed, !polling) && polling) fail("threads wait for each other");
    for (int i = 0; i < threads; i++) {
      if (fibers[i].state != (polling ? State::kPolling : State::kAtBarrier)) continue;
      fibers[i].state = State::kReady;
      more = true;
    }
  }
  return true;
}

// SM holds a block. Blocks take turns at the first, unless they wait for each other.
struct SM {
  Fiber own[kMaxThreads];
  char *stacks = nullptr, *shared_end;
  int started = 0;
  Index block;

  // Shared memory starts as NaN, and ends at a page that faults.
  bool start(Index index, int threads, int shared_bytes) {
    if (!stacks) {
      stacks = map(size_t{kMaxThreads} * (kStackBytes + 64)), shared_end = map(2 * kSharedRoom) + kSharedRoom;
      mprotect(shared_end, kSharedRoom, PROT_NONE);
    }
    for (fibers = own; started < threads; started++) start_fiber(stacks, started);
    for (int i = 0; i < threads; i++) {
      own[i].state = State::kReady;
      own[i].copies.clear();
      own[i].commits = 0;
    }
    block = index;
    memset(shared_end - shared_bytes, 0xff, shared_bytes);
    return resume(threads, shared_bytes);
  }

  bool resume(int threads, int shared_bytes) {
    fibers = own, blockIdx = block, shared = shared_end - shared_bytes;
    for (int i = 0; i < threads; i++) {
      if (own[i].state == State::kAtGrid) own[i].state = State::kReady;
    }
    return run_block(threads);
  }
};

static void launch(const char* name, const int (&info)[3], int grid_x, int grid_y, const void* args,
                   void (*run)(const void*)) {
  const int threads = info[0], shared_bytes = info[1] < 0 ? 99 << 10 : (info[1] + 15) / 16 * 16;
  kernel_name = name, kernel = run, kernel_args = args;
  static SM sms[kSMs];
  std::vector<SM*> waiting;
  for (int block = 0; block < grid_x * grid_y; block++) {
    if (waiting.size() == kSMs) fail("blocks wait for one that has no SM");
    SM& sm = sms[waiting.size()];
    if (!sm.start({static_cast<unsigned>(block % grid_x), static_cast<unsigned>(block / grid_x)}, threads, shared_bytes)) waiting.push_back(&sm);
  }
  while (!waiting.empty()) {
    grid_progressed = false;
    for (SM* sm : std::exchange(waiting, {})) {
      if (!sm->resume(threads, shared_bytes)) waiting.push_back(sm);
    }
    if (!grid_progressed) fail("blocks wait for each other");
  }
}

}  // namespace emu
