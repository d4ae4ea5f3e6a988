// The activation between an MLP's two products.
//
// Oracle  ref.Gated.
#pragma once

#include "common.cuh"

// Gate is op.Gate.
struct Gate {
  float slope, cubic, limit, shift;

  DEVICE float operator()(float gate, float up) const {
    const float g = gate > limit ? limit : gate, u = fabsf(up) > limit ? copysignf(limit, up) : up;  // which keeps a NaN
    return fast_divide(g, 1.f + fast_exp2(-kLog2E * g * fmaf(cubic * g, g, slope))) * (u + shift);
  }
};
