// Runs a traced formula as a register program, as one more loss in the element-wise loop.
// Every register is a run of samples, so an instruction's dispatch is paid once for them all.
#include "kernels/formula/formula.hpp"

#include <span>

#include "kernels/formula/operations.hpp"
#include "kernels/loops/elementwise/elementwise.hpp"
#include "kernels/loops/linear/narrow.hpp"

namespace fusedloss {
namespace {

// Short enough that twenty live registers stay in the first-level cache.
constexpr Index kRun = 256;
// Registers that lie a multiple of 4,096 bytes apart would make loads wait for unrelated stores.
constexpr Index kPitch = kRun + 48;

// The program's results, seen as a loss whose target is the value and whose output is a gradient.
template <class T>
struct Computed : ElementwiseLoss {
  static constexpr std::array kOutputs = {"grad"};
  static constexpr double kCost = 0.05;
  FL_INLINE Terms<T, 1> operator()(Vec<T> value, Vec<T> grad) const {
    return {.value = value, .grad = {grad}, .curvature = {grad * grad}, .hessian = {0}};
  }
};

int steps_for(Want want, const Program& program) {
  return want >= Want::kGrad ? program.length : program.value_length;
}

// Every register but those of the inputs, which move from run to run.
template <class T>
Register<T>* make_registers(const Program& program, int inputs, Scratch& scratch) {
  constexpr Index kGroup = kLanes<Group<T>>;
  const int temporaries = inputs + program.constant_count;
  Register<T>* const registers = scratch.take<Register<T>>(program.register_count);
  T* memory = scratch.take<T>(program.constant_count * kGroup +
                              (program.register_count - temporaries) * kPitch);
  for (int r = inputs; r < program.register_count; ++r) {
    const bool constant = r < temporaries;
    if (constant) Vec<Group<T>>(program.constants[r - inputs]).store(memory);
    registers[r] = {memory, constant ? 0 : kGroup};
    memory += constant ? kGroup : kPitch;
  }
  return registers;
}

// Fetches some cache lines of each array, from this sample on.
template <class T>
void prefetch(const Block<T>& block, Index first, Index lines) {
  const auto of_array = [&](const T* data) {
    for (Index i = 0; data && i < lines; ++i)
      __builtin_prefetch(data + first + i * (64 / sizeof(T)));
  };
  for (int c = 0; c < block.job.target_count; ++c) of_array(block.targets[c]);
  for (int p = 0; p < block.job.output_count; ++p) {
    of_array(block.outputs[p]);
    of_array(block.grads[p]);
  }
}

// Runs the first `steps` instructions on the samples from `start` on.
template <class T>
void execute(const Block<T>& block, Register<T>* registers, int steps, Index start, Index count) {
  const Job& job = block.job;
  const auto point = [&](int r, const T* data) {
    registers[r] = {const_cast<T*>(data) + start, kLanes<Group<T>>};
  };
  for (int c = 0; c < job.target_count; ++c) point(c, block.targets[c]);
  const bool reads_outputs = steps > job.settings->program.check_length;
  for (int p = 0; reads_outputs && p < job.output_count; ++p) {
    point(job.target_count + p, block.outputs[p]);
  }
  // Each instruction fetches its share of a later run, so that memory and arithmetic overlap.
  const Index lines = ceil_div(kRun * sizeof(T) / 64, std::max(steps, 1));
  Index fetched = 0;
  for (const Instruction& instruction : std::span(job.settings->program.instructions, steps)) {
    if (block.ahead && fetched < kRun) prefetch(block, start + block.ahead + fetched, lines);
    fetched += lines * (64 / sizeof(T));
    const Step<T> step = std::get<Step<T>>(kOperations[instruction.operation].steps);
    step(registers[instruction.result].data, registers, instruction.arguments, count);
  }
}

template <class T>
bool any_that_counts(const T* flags, const T* weights, Index count) {
  Vec<T> found = 0;
  for (Index i = 0; i < count; i += kLanes<T>) {
    const Vec<T> flag = Vec<T>::load(flags + i);
    found += weights ? keep(Vec<T>::load(weights + i) != 0, flag) : flag;
  }
  return any(found != 0);
}

void flag_outside_support(const Block<double>& block) {
  const Job& job = block.job;
  const Program& program = job.settings->program;
  Scratch scratch(block.shelf);
  Register<double>* const registers =
      make_registers<double>(program, job.target_count + job.output_count, scratch);
  for (Index start = 0; start < block.count; start += kRun) {
    const Index count = std::min(kRun, block.count - start);
    execute(block, registers, program.check_length, start, count);
    std::copy_n(registers[program.check_register].data, count, block.values + start);
  }
}

template <class T>
double evaluate(const Block<T>& block) {
  const Job& job = block.job;
  const Program& program = job.settings->program;
  const int inputs = job.target_count + job.output_count;
  const bool differentiates = block.want >= Want::kGrad;
  Scratch scratch(block.shelf);
  Register<T>* const registers = make_registers<T>(program, inputs, scratch);

  Block<T> run(job, block.shelf, block.grad_scale);
  run.want = block.want;
  Tally tally;
  for (Index start = 0; start < block.count; start += kRun) {
    const auto from_start = [&](auto* data) { return data ? data + start : nullptr; };
    run.count = std::min(kRun, block.count - start);
    execute(block, registers, steps_for(block.want, program), start, run.count);
    run.weights = from_start(block.weights);
    if (program.check_length &&
        any_that_counts(registers[program.check_register].data, run.weights, run.count)) {
      return kNaN;
    }
    run.upstream = from_start(block.upstream);
    run.values = from_start(block.values);
    run.targets[0] = registers[program.results[0]].data;
    Totals found = kNoTotals;
    for (int p = 0; p < (differentiates ? job.output_count : 1); ++p) {
      run.outputs[0] = registers[program.results[differentiates ? 1 + p : 0]].data;
      run.grads[0] = from_start(block.grads[p]);
      run.curvatures[0] = from_start(block.curvatures[p]);
      found.value = Elementwise<Computed, Group<T>>::evaluate(run);
    }
    tally.add(found);
  }
  return tally.totals().value;
}

BlockEvaluator evaluator_for(const Job& job) {
  const Program& program = job.settings->program;
  return {.in_float = evaluate<float>,
          .in_double = evaluate<double>,
          .cost = 0.1 + 0.04 * steps_for(job.want, program),
          .flag_targets = program.check_length ? flag_outside_support : nullptr};
}

constexpr Loop kFormulaLoop = {
    .subnormals = Subnormals::kKeep,
    .weigh = [](const Pass& pass) { return weigh_blocks(pass, evaluator_for(pass.job)); },
    .evaluate = [](const Pass& pass) { return evaluate_blocks(pass, evaluator_for(pass.job)); }};

}  // namespace

KernelEntry formula_kernel() {
  const Signature signature = {.name = "formula",
                               .operands = {{.name = "output", .repeats = true},
                                            {.name = "target",
                                             .role = Role::kTarget,
                                             .support = {.rule = "be in the formula's support"}}},
                               .options = {.program = "program"}};
  // Along a vector, only the program differs.
  return {.signature = signature,
          .run = run_loop<kFormulaLoop>,
          .after_layer = run_after_layer<kFormulaLoop>,
          .along_vector = run_loop<kFormulaLoop>,
          .along_vector_after_layer = run_after_layer<kFormulaLoop>};
}

OperationEntry formula_operation(int code) {
  if (code >= std::ssize(kOperations)) return {nullptr, 0};
  return {kOperations[code].name, kOperations[code].arity};
}

}  // namespace fusedloss
