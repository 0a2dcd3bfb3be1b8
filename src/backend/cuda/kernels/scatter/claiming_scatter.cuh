// Deterministic scatter of rows that replace those in the result, with no sort: each row goes to the last of
// its updates, which an atomic maximum finds.
//
// Tiles: a thread takes one update's claim, or one word of up to 16 bytes, with no pipeline.
#pragma once

#include "backend/cuda/kernels/scatter/claiming_params.hpp"

template <class W>
__forceinline__ void move_word(const ClaimingParams& params, i64 item) {
  W* const result = static_cast<W*>(params.result);
  if (params.pass == ClaimingPass::Copy) {
    result[item] = static_cast<const W*>(params.data)[item];
    return;
  }
  const i64 update = params.width == 1 ? item : item / params.width;
  const i64 row = params.rows[update];
  if (!is_inside(row, params.row_count)) return;
  W* const place = result + row * params.width + (item - update * params.width);
  W* const log = static_cast<W*>(params.undo_log);
  if (params.pass == ClaimingPass::Log) {
    log[item] = *place;
  } else if (params.pass == ClaimingPass::Undo) {
    *place = log[item];  // the updates of one row have logged the same bits
  } else {
    const W word =
        *(params.pass == ClaimingPass::DryRun ? place : static_cast<const W*>(params.updates) + item);
    if (params.claims[row] == update) *place = word;
  }
}

extern "C" __global__ void __launch_bounds__(claiming_threads) kernel(const ClaimingParams params) {
  wait_for_earlier_kernels();
  const i64 item = i64(blockIdx.x) * claiming_threads + threadIdx.x;
  if (item >= params.items) return;
  if (params.pass == ClaimingPass::Offer || params.pass == ClaimingPass::Claim) {
    const i64 row = params.rows[item];
    // While kernels are being tuned, the rows are leftovers.
    if (!is_inside(row, params.row_count)) return;
    // The offer that stays is mostly a late one, so few updates need an atomic.
    if (params.pass == ClaimingPass::Offer) {
      params.claims[row] = u32(item);
    } else if (params.claims[row] < item) {
      atomicMax(params.claims + row, u32(item));
    }
    return;
  }
  switch (params.word_bytes) {
    case 1: return move_word<Word<1>>(params, item);
    case 2: return move_word<Word<2>>(params, item);
    case 4: return move_word<Word<4>>(params, item);
    case 8: return move_word<Word<8>>(params, item);
    default: return move_word<Word<16>>(params, item);
  }
}
