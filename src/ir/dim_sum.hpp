#pragma once

#include <utility>
#include <vector>

#include "ir/dim.hpp"
#include "ir/limits.hpp"
#include "support/arithmetic.hpp"

namespace castiron {

// A sum of many Dims. Adding them one to another would sort all the terms each time.
class DimSum {
 public:
  explicit DimSum(int64_t constant) : constant_(constant) {}

  void add(const Dim& part) {
    constant_ = checked_add(constant_, part.constant());
    terms_.insert(terms_.end(), part.terms().begin(), part.terms().end());
    // Like terms are merged now and then, which also holds the sum to the limit.
    if (std::ssize(terms_) > 32L * limits::dim_complexity) add(Dim(std::exchange(terms_, {})));
  }

  Dim total() && { return Dim(std::move(terms_)) + constant_; }

 private:
  int64_t constant_;
  std::vector<Term> terms_;
};

}  // namespace castiron
