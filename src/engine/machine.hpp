// The options that depend on the machine, as every interface spells them.
#pragma once

#include <string>
#include <string_view>

#include "engine/options.hpp"

namespace castiron {

// The first usable GPU, else the CPU. If it passes a GPU over, it says why, once.
const std::string& best_device();

// "auto", "cpu", "cuda", "cuda:1" or "reference".
void set_device(Options& options, std::string_view name);

std::string default_cache_dir();

}  // namespace castiron
