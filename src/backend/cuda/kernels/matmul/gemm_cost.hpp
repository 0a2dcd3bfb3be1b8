// A model of what a tiling of wgmma_gemm.cuh costs, and of what cuBLASLt would.
#pragma once

#include "backend/cuda/kernels/matmul/wgmma_tiling.hpp"

namespace castiron::cuda {

// Times are cycles, and rates are bytes in a cycle of one multiprocessor. scripts/fit_gemm_rates.cpp fits
// them to random shapes on an H100, and prints them in this order.
struct GemmRates {
  double launch = 2600;
  double product = 0.949;
  double window_copy_rate = 243;
  double copy_rate = 417;
  double l2_rate = 52.5;
  double l2_share = 0.269;
  double pair_share = 0.796;
  double l2_miss = 0.253;
  double memory_rate = 21.3;
  double result_rate = 11.4;
  double step = 180;
  double lone_column = 0.498;
  double tap_latency = 644;
  double copy_latency = 753;
  double finish = 71;
  double store = 0.0645;
  double activation = 0.0726;
  double residual = 0.0389;
  double crowded_residual = 0.0917;
  double unaligned = 0.245;
  double overlap = 2.04;
  double team_overlap = 1.32;
  double exposed_finish = 1.18;
  double early_start = 0.04;
  double narrow = 0.666;
  double throttle = 0.0357;
  double last_finish = 0.659;
  double split = 704;
  double split_block = 166;
  double split_result = 0.216;
  double crowded_split = 1280;
  double ring_result = 0.0485;
  double pair = 1870;
  double alone = 440;
  double library_launch = 5520;
  double library_product = 1.16;
  double library_step = 100;
  double library_memory_rate = 9.62;
  double library_pass = 926;
  double library_pass_rate = 15.3;
};

double estimate_cycles(GemmWork work, const Tiling& tiling, const DeviceModel& gpu,
                       const GemmRates& rates = {});

// For a matmul. An epilogue that is more than a bias and a residual needs a pass of its own.
double estimate_library_cycles(const GemmWork& work, bool needs_a_pass, const DeviceModel& gpu,
                               const GemmRates& rates = {});

}  // namespace castiron::cuda
