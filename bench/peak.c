// Prints the float32 GFLOP/s of one core on multiply-adds that touch no memory. Build it for the host.
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
enum { lanes = 16, sums = 24 };
#elif defined(__AVX__)
enum { lanes = 8, sums = 12 };
#elif defined(__aarch64__)
enum { lanes = 4, sums = 24 };
#else
enum { lanes = 4, sums = 12 };
#endif
typedef float Vector __attribute__((vector_size(4 * lanes)));

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int main(void) {
  enum { steps = 10000000 };
  static volatile Vector unknown;
  const Vector factor = unknown + 0.5F;
  const Vector term = unknown + 1.0F;
  double best = 0;
  for (int round = 0; round < 20; ++round) {
    Vector totals[sums];
    for (int i = 0; i < sums; ++i) totals[i] = unknown;
    const double start = seconds();
    for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 24
      for (int i = 0; i < sums; ++i) totals[i] = totals[i] * factor + term;
    }
    for (int i = 0; i < sums; ++i) unknown = totals[i];
    const double rate = 2e-9 * steps * sums * lanes / (seconds() - start);
    if (rate > best) best = rate;
  }
  printf("%.1f\n", best);
  return 0;
}
