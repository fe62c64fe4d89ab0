// What a loop finds out about some samples, and how such findings are added up.
#pragma once

#include <cmath>
#include <tuple>

#include "kernels/memory/views.hpp"

namespace fusedloss {

// A weighted loss of this size could make a sum overflow although the mean would not. It is added
// up apart, times kHugeScale.
constexpr double kHuge = 1e280;
constexpr int kHugeExponent = 200;
constexpr double kHugeScale = 0x1p-200;

struct Totals {
  double value, huge_value, weight;
  Fault fault;
};

constexpr Totals kNoTotals = {0, 0, 0, {Argument::kNone, 0, 0}};

inline bool faulty(const Totals& totals) { return totals.fault.argument != Argument::kNone; }

// Keeps the fault that comes first.
inline void report(Totals& totals, const Fault& fault) {
  const Fault& kept = totals.fault;
  if (std::tie(fault.argument, fault.position) < std::tie(kept.argument, kept.position)) {
    totals.fault = fault;
  }
}

[[gnu::cold]] inline void report(Totals& totals, const Job& job, Argument argument, Index sample,
                                 double value, Index column = 0) {
  const Index position =
      offset_of(job.position_shape, job.position, sample) + column * job.position.column_stride;
  report(totals, {argument, position, value});
}

// Adds totals, and carries the rounding errors along (Knuth's two-sum).
class Tally {
 public:
  [[gnu::noinline]] void add(const Totals& part) {
    add(sum_.value, value_error_, part.value);
    add(sum_.weight, weight_error_, part.weight);
    sum_.huge_value += part.huge_value;
    if (faulty(part)) report(sum_, part.fault);
  }

  Totals totals() const {
    return {.value = sum_.value + value_error_,
            .huge_value = sum_.huge_value,
            .weight = sum_.weight + weight_error_,
            .fault = sum_.fault};
  }

 private:
  static void add(double& sum, double& error, double x) {
    const double next = sum + x, taken = next - sum;
    if (std::isfinite(next)) error += (sum - (next - taken)) + (x - taken);
    sum = next;
  }

  Totals sum_ = kNoTotals;
  double value_error_ = 0, weight_error_ = 0;
};

}  // namespace fusedloss
