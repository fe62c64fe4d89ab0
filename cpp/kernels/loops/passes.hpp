// The passes of a call, the same for every loop: weigh if a gradient needs it, then evaluate, in
// the precision and at the scale that keep every intermediate in range.
#pragma once

#include "kernels/loops/schedule.hpp"

namespace fusedloss {

struct Pass {
  const Job& job;
  const Schedule& schedule;
  bool in_double;
  double weight_scale;  // a power of two that multiplies every sample weight; 1 in float
  double grad_scale;    // multiplies every gradient

  Pass for_job(const Job& other) const {
    return {other, schedule, in_double, weight_scale, grad_scale};
  }
};

// For a loop that cannot do a few samples again: evaluate(pass), and all of it again in double if
// float may have overflowed. A job in place has lost its input by then.
template <class Evaluate>
Totals again_if_not_finite(Pass pass, const Evaluate& evaluate) {
  const Totals totals = evaluate(pass);
  if (pass.in_double || pass.job.in_place || faulty(totals) || std::isfinite(totals.value))
    return totals;
  pass.in_double = true;
  return evaluate(pass);
}

struct Loop {
  Subnormals subnormals;
  // Checks the weights and adds them up. For a job in place it checks all that could be bad.
  Totals (*weigh)(const Pass&);
  // For a value alone, it checks and adds up the weights too, so that they are read only once.
  Totals (*evaluate)(const Pass&);
};

// The body of a kernel's entry point. No exception leaves it.
Status run_passes(const Loop& loop, const Job& job, Runtime& runtime, Outcome& outcome);

template <const Loop& kLoop>
Status run_loop(const Job& job, Runtime& runtime, Outcome& outcome) {
  return run_passes(kLoop, job, runtime, outcome);
}

}  // namespace fusedloss
