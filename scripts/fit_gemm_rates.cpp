// Fits the GemmRates of an H100 to the timings that time_gemm_tiles.py prints, which it reads from standard
// input. Every fifth run of 15 products is held out, to show how much slower than the best tiling the model's
// choice is.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iostream>
#include <map>
#include <sstream>

#include "backend/cuda/kernels/matmul/gemm_cost.hpp"
#include "support/text.hpp"

namespace {

using namespace castiron::cuda;
using Numbers = std::array<double, sizeof(GemmRates) / sizeof(double)>;

constexpr double cycles_in_a_microsecond = 1755;
// How strongly the fit is held to the present rates, which also serve shapes that the timings lack.
constexpr double inertia = 3e-5;
// Estimates that are this near each other, in their logarithms, are about as likely to be chosen.
constexpr double softness = 0.02;

struct Product {
  GemmWork work;
  std::vector<std::pair<Tiling, double>> timed;
  double best = INFINITY;
  double library = 0;  // for a matmul
};

Product parse(const std::string& line, const DeviceModel& gpu) {
  std::istringstream fields(line);
  Product product{.work = {.has_aligned_rows = true}};
  GemmWork& work = product.work;
  int64_t channels = 0;
  double side = 0;
  bool stores_bytes = false;
  std::string format;
  fields >> work.rows >> work.columns >> channels >> side >> work.has_residual >> work.has_activation >>
      stores_bytes;
  work.result_bytes = stores_bytes ? 1 : 2;
  std::getline(fields >> std::ws, format, ';');
  work.is_conv = side > 0;
  work.steps = channels / (format == "fp16" ? 64 : 128) * (work.is_conv ? 9 : 1);
  work.promotes = format == "fp8" && 128 * work.steps > deepest_float8_sum;
  if (work.is_conv) {
    work.taps = 3;
    work.reach = 2;
    work.growth = (side + 2) / side;
  }
  std::map<std::string, double> cycles;
  for (std::string entry; std::getline(fields >> std::ws, entry, ';');)
    cycles[entry.substr(0, entry.rfind(' '))] =
        std::stod(entry.substr(entry.rfind(' '))) * cycles_in_a_microsecond;
  for (const Tiling& tiling : tilings(work, tile_shapes(work), gpu)) {
    if (!cycles.contains(tiling.name())) continue;
    product.timed.emplace_back(tiling, cycles[tiling.name()]);
    product.best = std::min(product.best, cycles[tiling.name()]);
  }
  std::erase_if(product.timed, [&](const auto& one) { return one.second > 1.7 * product.best; });
  if (!work.is_conv) product.library = cycles[work.has_activation ? "library, then epilogue" : "library"];
  return product;
}

// What choosing by the estimates loses, and the mean squared error of their logarithms. In that, tilings far
// from the best hardly count.
double loss(const std::vector<Product>& products, const GemmRates& rates, const DeviceModel& gpu) {
  double total = 0;
  for (const Product& product : products) {
    double weights = 0;
    double errors = 0;
    double squares = 0;
    double chances = 0;
    double regrets = 0;
    for (const auto& [tiling, cycles] : product.timed) {
      const double weight = std::pow(product.best / cycles, 5);
      const double error = std::log(estimate_cycles(product.work, tiling, gpu, rates) / cycles);
      weights += weight;
      errors += weight * error;
      squares += weight * error * error;
      const double regret = std::log(cycles / product.best);
      const double chance = std::exp(-(error + regret) / softness);
      chances += chance;
      regrets += chance * regret;
    }
    total += 0.4 * regrets / chances;
    // An error that all of a product's tilings share changes no choice among them, so it counts for less.
    total += squares / weights - 0.7 * std::pow(errors / weights, 2);
    if (product.library == 0) continue;
    const double estimate = estimate_library_cycles(product.work, product.work.has_activation, gpu, rates);
    total += 0.3 * std::pow(std::log(estimate / product.library), 2);
  }
  return total / static_cast<double>(products.size());
}

// By coordinate descent, in ever smaller factors.
GemmRates fit(const std::vector<Product>& products, const DeviceModel& gpu) {
  const auto start = std::bit_cast<Numbers>(GemmRates());
  const auto cost = [&](const Numbers& numbers) {
    double drift = 0;
    for (size_t i = 0; i < numbers.size(); ++i) drift += std::pow(std::log(numbers[i] / start[i]), 2);
    return loss(products, std::bit_cast<GemmRates>(numbers), gpu) + inertia * drift;
  };
  Numbers best = start;
  double least = cost(best);
  for (int round = 0; round < 60; ++round) {
    const double step = 0.4 * std::pow(0.93, round);
    for (size_t i = 0; i < 2 * best.size(); ++i) {
      Numbers trial = best;
      trial[i / 2] *= std::exp(i % 2 == 0 ? step : -step);
      if (const double found = cost(trial); found < least) std::tie(best, least) = std::pair(trial, found);
    }
  }
  return std::bit_cast<GemmRates>(best);
}

void report(const char* label, const std::vector<Product>& products, const GemmRates& rates,
            const DeviceModel& gpu) {
  double logarithms = 0;
  double worst = 1;
  for (const Product& product : products) {
    const auto chosen = std::ranges::min_element(product.timed, {}, [&](const auto& one) {
      return estimate_cycles(product.work, one.first, gpu, rates);
    });
    logarithms += std::log(chosen->second / product.best);
    worst = std::max(worst, chosen->second / product.best);
  }
  std::cout << castiron::text("{}: the choice takes {:.3f} of the best time, and at worst {:.2f}\n", label,
                              std::exp(logarithms / static_cast<double>(products.size())), worst);
}

}  // namespace

int main() try {
  const DeviceModel gpu = typical_device(90);
  std::vector<Product> fitted;
  std::vector<Product> held_out;
  for (std::string line; std::getline(std::cin, line);)
    ((fitted.size() + held_out.size()) / 15 % 5 == 4 ? held_out : fitted).push_back(parse(line, gpu));
  const GemmRates rates = fit(fitted, gpu);
  report("present rates, held out", held_out, {}, gpu);
  report("new rates, fitted", fitted, rates, gpu);
  report("new rates, held out", held_out, rates, gpu);
  for (const double number : std::bit_cast<Numbers>(rates)) std::cout << castiron::text("{:.3g}\n", number);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
