// What the attention kernels on tensor cores share.
#pragma once

#include "backend/cuda/kernels/attention/attention.cuh"
#include "backend/cuda/kernels/mma_sync.cuh"

// Adds 32 bytes of weights of each row to its total, which all four of its threads then hold: that of the
// upper row in totals[0], and the lower in totals[2]. The weights are taken as rounded, so that the shares
// come to exactly 1.
__forceinline__ void add_weights(float (&totals)[4], const u32* weights) {
  multiply(totals, weights, word_of_ones, word_of_ones);
}
