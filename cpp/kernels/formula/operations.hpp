// The operations of a formula. Each takes a run of samples from registers to a register.
#pragma once

#include <tuple>

#include "kernels/loops/elementwise/block.hpp"
#include "kernels/math/bessel.hpp"
#include "kernels/math/gamma.hpp"
#include "kernels/math/normal.hpp"

namespace fusedloss {
namespace {

// A constant is one group of lanes, read again and again.
template <class T>
struct Register {
  T* data;
  Index step;
};

template <class T>
using Step = void (*)(T*, const Register<T>*, const std::int32_t*, Index);

// G is the registers that go through the function side by side.
template <class G, class Function, int... k>
void apply(Scalar<G>* result, const Register<Scalar<G>>* registers, const std::int32_t* arguments,
           Index count) {
  using T = Scalar<G>;
  Register<T> from[] = {registers[arguments[k]]...};
  for (const T* end = result + count; result < end; result += kLanes<G>) {
    Vec<G>(Function()(Vec<G>::load(from[k].data)...)).store(result);
    ((from[k].data += from[k].step / (kUnroll / kRegisters<G>)), ...);
  }
}

struct Operation {
  const char* name;
  int arity;
  std::tuple<Step<double>, Step<float>> steps;  // float is for measuring the math functions
};

template <int... k, class Function>
constexpr Operation operation(const char* name, Function) {
  return {name, sizeof...(k), {apply<Group<double>, Function, k...>, apply<float, Function, k...>}};
}

template <class V>
FL_INLINE V log_add_exp(V a, V b) {
  return select(a == b, a + kLog2,
                select(a < b, b, a) + log1p_of_fraction(exp_nonpositive(-abs(a - b))));
}

// For a function through the origin: a zero keeps its sign, as in NumPy.
template <class V>
FL_INLINE V odd_at_zero(V x, V result) {
  return select(x == 0, x, result);
}

#define FL_UNARY(name, expression) operation<0>(name, [](auto a) FL_ALWAYS { return expression; })
#define FL_BINARY(name, expression) \
  operation<0, 1>(name, [](auto a, auto b) FL_ALWAYS { return expression; })

// NumPy's and SciPy's names. A comparison gives 1 or 0.
constexpr Operation kOperations[] = {
    FL_BINARY("add", a + b),
    FL_BINARY("subtract", a - b),
    FL_BINARY("multiply", a* b),
    FL_BINARY("divide", a / b),
    FL_BINARY("power", pow(a, b)),
    FL_BINARY("minimum", select(b == b, min(a, b), b)),
    FL_BINARY("maximum", select(b == b, max(a, b), b)),
    FL_BINARY("logaddexp", log_add_exp(a, b)),
    FL_BINARY("xlogy", keep((a != 0) | (b != b), a* log(b))),
    FL_BINARY("less", keep(a < b, 1)),
    FL_BINARY("less_equal", keep(a <= b, 1)),
    FL_BINARY("equal", keep(a == b, 1)),
    FL_BINARY("not_equal", keep(a != b, 1)),
    FL_BINARY("times_or_zero", times_or_zero(a, b)),
    FL_BINARY("over_or_zero", keep(a != 0, a / b)),
    FL_UNARY("negative", -a),
    FL_UNARY("absolute", abs(a)),
    FL_UNARY("sign", select(a > 0, 1, select(a < 0, -1, keep(a != 0, a)))),
    FL_UNARY("sqrt", sqrt(a)),
    FL_UNARY("exp", exp(a)),
    FL_UNARY("expm1", odd_at_zero(a, expm1(a))),
    FL_UNARY("log", log(a)),
    FL_UNARY("log1p", odd_at_zero(a, log1p(a))),
    FL_UNARY("tanh", odd_at_zero(a, tanh(a).value)),
    FL_UNARY("tanh_slope", tanh(a).slope),
    FL_UNARY("sin", sin(a)),
    FL_UNARY("cos", cos(a)),
    FL_UNARY("expit", softplus(a).slope),
    FL_UNARY("log_expit", -softplus(-a).value),
    FL_UNARY("gammaln", lgamma(a)),
    FL_UNARY("digamma", digamma(a)),
    FL_UNARY("trigamma", trigamma(a)),
    FL_BINARY("betaln", log_beta(a, b)),
    FL_BINARY("digamma_step", digamma_step(a, b)),
    FL_UNARY("arctan", arctan(a)),
    FL_UNARY("arcsinh", odd_at_zero(a, arcsinh(a))),
    FL_UNARY("erf", odd_at_zero(a, erf(a))),
    FL_UNARY("erfc", erfc(a)),
    FL_UNARY("ndtr", ndtr(a)),
    FL_UNARY("log_ndtr", log_ndtr(a)),
    FL_UNARY("normal_hazard", normal_hazard(a).value),
    FL_UNARY("normal_hazard_slope", normal_hazard(a).slope),
    FL_UNARY("i0e", sqrt(Bessel(abs(a)).scaled_square())),
    FL_UNARY("bessel_gap", Bessel(a).gap()),
    FL_UNARY("bessel_bend", Bessel(a).bend()),
    operation<0, 1, 2>("multiply_add",
                       [](auto a, auto b, auto c) FL_ALWAYS { return fma(a, b, c); }),
    operation<0, 1, 2>("where",
                       [](auto c, auto a, auto b) FL_ALWAYS { return select(c != 0, a, b); }),
};

#undef FL_UNARY
#undef FL_BINARY

}  // namespace
}  // namespace fusedloss
