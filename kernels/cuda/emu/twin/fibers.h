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
enum class State { kReady, kAtWarpOp, kAtBarrier, kPolling, kDone };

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

constexpr int kMaxThreads = 1024, kStackBytes = 64 << 10, kSharedRoom = 256 << 10;

static Index threadIdx, blockIdx;
static char* shared;
static Fiber fibers[kMaxThreads], *current;
static Jump scheduler;
static const char* kernel_name;
static void (*kernel)(const void*);
static const void* kernel_args;
static bool progressed;  // whether any thread has got further in this pass over the block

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

static void start_fiber(int thread) {
  static char* stacks = map(size_t{kMaxThreads} * (kStackBytes + 64));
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
      polling += current->state == State::kPolling;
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

static void run_block(int threads) {
  for (int i = 0; i < threads; i++) {
    fibers[i].state = State::kReady;
    fibers[i].copies.clear();
    fibers[i].commits = 0;
  }
  for (bool more = true; std::exchange(more, false);) {
    for (int first = 0; first < threads; first += 32) run_warp(first);
    const bool polling = std::any_of(fibers, fibers + threads, [](const Fiber& f) { return f.state == State::kPolling; });
    if (!std::exchange(progressed, !polling) && polling) fail("threads wait for each other");
    for (int i = 0; i < threads; i++) {
      if (fibers[i].state != (polling ? State::kPolling : State::kAtBarrier)) continue;
      fibers[i].state = State::kReady;
      more = true;
    }
  }
}

static void launch(const char* name, const int (&info)[3], int grid_x, int grid_y, const void* args,
                   void (*run)(const void*)) {
  const int threads = info[0], shared_bytes = info[1] < 0 ? 99 << 10 : (info[1] + 15) / 16 * 16;
  kernel_name = name, kernel = run, kernel_args = args;
  static int started = 0;
  while (started < threads) start_fiber(started++);

  // Shared memory starts as NaN, and ends at a page that faults.
  static char* shared_end = [] {
    char* end = map(2 * kSharedRoom) + kSharedRoom;
    mprotect(end, kSharedRoom, PROT_NONE);
    return end;
  }();
  shared = shared_end - shared_bytes;
  for (int block = 0; block < grid_x * grid_y; block++) {
    blockIdx = {static_cast<unsigned>(block % grid_x), static_cast<unsigned>(block / grid_x)};
    memset(shared, 0xff, shared_bytes);
    progressed = true;
    run_block(threads);
  }
}

}  // namespace emu
