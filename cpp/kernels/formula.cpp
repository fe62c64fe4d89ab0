// Runs a traced formula as a register program, as one more loss in the element-wise loop.
// Every register is a run of samples, so an instruction's dispatch is paid once for them all.
#include "kernels/elementwise.hpp"
#include "kernels/entries.hpp"
#include "kernels/math/gamma.hpp"
#include "kernels/scratch.hpp"

namespace fusedloss {
namespace {

// Short enough that twenty live registers stay in the first-level cache.
constexpr Index kRun = 256;
// Registers that lie a multiple of 4,096 bytes apart would make loads wait for unrelated stores.
constexpr Index kPitch = kRun + 48;

template <class T>
using Group = Several<T, kAbreast>;

// A constant is one group of lanes, read again and again.
template <class T>
struct Register {
  T* data;
  Index step;
};

template <class T>
using Step = void (*)(T*, const Register<T>*, const std::int32_t*, Index);

template <class T, class Function, int... k>
void apply(T* result, const Register<T>* registers, const std::int32_t* arguments, Index count) {
  Register<T> from[] = {registers[arguments[k]]...};
  for (const T* end = result + count; result < end; result += kLanes<Group<T>>) {
    Vec<Group<T>>(Function()(Vec<Group<T>>::load(from[k].data)...)).store(result);
    ((from[k].data += from[k].step), ...);
  }
}

struct Operation {
  const char* name;
  std::tuple<Step<double>, Step<float>> steps;  // float is for measuring the math functions
};

template <int... k, class Function>
constexpr Operation operation(const char* name, Function) {
  return {name, {apply<double, Function, k...>, apply<float, Function, k...>}};
}

template <class V>
FL_INLINE V log_add_exp(V a, V b) {
  return select(a == b, a + kLog2, select(a < b, b, a) + log1p(exp_nonpositive(-abs(a - b))));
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
    FL_UNARY("negative", -a),
    FL_UNARY("absolute", abs(a)),
    FL_UNARY("sign", select(a > 0, 1, select(a < 0, -1, a))),
    FL_UNARY("sqrt", sqrt(a)),
    FL_UNARY("exp", exp(a)),
    FL_UNARY("expm1", expm1(a)),
    FL_UNARY("log", log(a)),
    FL_UNARY("log1p", log1p(a)),
    FL_UNARY("tanh", tanh(a).value),
    FL_UNARY("tanh_slope", tanh(a).slope),
    FL_UNARY("sin", sin(a)),
    FL_UNARY("cos", cos(a)),
    FL_UNARY("expit", softplus(a).slope),
    FL_UNARY("log_expit", -softplus(-a).value),
    FL_UNARY("gammaln", lgamma(a)),
    FL_UNARY("digamma", digamma(a)),
    operation<0, 1, 2>("multiply_add",
                       [](auto a, auto b, auto c) FL_ALWAYS { return fma(a, b, c); }),
    operation<0, 1, 2>("where",
                       [](auto c, auto a, auto b) FL_ALWAYS { return select(c != 0, a, b); }),
};

// The program's results, seen as a loss whose target is the value and whose output is a gradient.
template <class T>
struct Computed : LossBase<T> {
  using LossBase<T>::LossBase;
  static constexpr int kOutputs = 1;
  FL_INLINE Terms<T, 1> operator()(Vec<T> value, Vec<T> grad) const {
    return {.value = value, .grad = {grad}, .curvature = {grad * grad}};
  }
};

template <class T>
void evaluate(const Block<T>& block, Totals& totals) {
  const Job& job = block.job;
  const Program& program = job.settings->program;
  const int inputs = 1 + job.output_count, temporaries = inputs + program.constant_count;
  const bool differentiates = job.want >= Want::kGrad;

  Scratch scratch;
  Register<T>* registers = scratch.take<Register<T>>(program.register_count);
  T* memory = scratch.take<T>(program.constant_count * kLanes<Group<T>> +
                              (program.register_count - temporaries) * kPitch);
  for (int r = inputs; r < program.register_count; ++r) {
    const bool constant = r < temporaries;
    if (constant) Vec<Group<T>>(program.constants[r - inputs]).store(memory);
    registers[r] = {memory, constant ? 0 : kLanes<Group<T>>};
    memory += constant ? kLanes<Group<T>> : kPitch;
  }

  Block<T> part(job, block.grad_scale);
  Tally tally;
  for (Index start = 0; start < block.count; start += kRun) {
    const auto from_start = [&](auto* data) { return data ? data + start : nullptr; };
    part.first = block.first + start, part.count = std::min(kRun, block.count - start);
    for (int r = 0; r < inputs; ++r)
      registers[r] = {const_cast<T*>(block.inputs[r]) + start, kLanes<Group<T>>};
    for (int i = 0; i < (differentiates ? program.length : program.value_length); ++i) {
      const Instruction& instruction = program.instructions[i];
      const Operation& op = kOperations[instruction.operation];
      std::get<Step<T>>(op.steps)(registers[instruction.result].data, registers,
                                  instruction.arguments, part.count);
    }
    part.weights = from_start(block.weights), part.values = from_start(block.values);
    part.inputs[0] = registers[program.results[0]].data;
    for (int p = 0; p < (differentiates ? job.output_count : 1); ++p) {
      part.inputs[1] = registers[program.results[differentiates ? 1 + p : 0]].data;
      part.grads[0] = from_start(block.grads[p]),
      part.curvatures[0] = from_start(block.curvatures[p]);
      Totals sum = kNoTotals;
      Elementwise<Computed, T>::evaluate(part, sum);
      if (p == 0) tally.add(sum);
    }
  }
  totals.value += tally.totals().value;
}

}  // namespace

Totals run_formula(const Job& job, Runtime& runtime) {
  const Program& program = job.settings->program;
  const int length = job.want >= Want::kGrad ? program.length : program.value_length;
  return run_blocks(job, runtime, {evaluate<float>, evaluate<double>, 0.1 + 0.04 * length});
}

const char* operation_name(int operation) {
  return operation < std::ssize(kOperations) ? kOperations[operation].name : nullptr;
}

}  // namespace fusedloss
