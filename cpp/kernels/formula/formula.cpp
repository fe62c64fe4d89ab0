// Runs a traced formula as a register program, as one more loss in the element-wise loop.
// Every register is a run of samples, so an instruction's dispatch is paid once for them all.
#include "kernels/formula/formula.hpp"
#include "kernels/formula/operations.hpp"
#include "kernels/loops/elementwise/elementwise.hpp"
#include "kernels/loops/linear/narrow.hpp"
#include "kernels/loops/weights.hpp"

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

template <class T>
double evaluate(const Block<T>& block) {
  const Job& job = block.job;
  const Program& program = job.settings->program;
  const int inputs = 1 + job.output_count;
  const bool differentiates = block.want >= Want::kGrad;
  Scratch scratch(block.shelf);
  Register<T>* const registers = make_registers<T>(program, inputs, scratch);

  Block<T> run(job, block.shelf, block.grad_scale);
  run.want = block.want;
  Tally tally;
  for (Index start = 0; start < block.count; start += kRun) {
    const auto from_start = [&](auto* data) { return data ? data + start : nullptr; };
    run.count = std::min(kRun, block.count - start);
    for (int r = 0; r < inputs; ++r)
      registers[r] = {const_cast<T*>(block.inputs[r]) + start, kLanes<Group<T>>};
    for (int i = 0; i < steps_for(block.want, program); ++i) {
      const Instruction& instruction = program.instructions[i];
      const Step<T> step = std::get<Step<T>>(kOperations[instruction.operation].steps);
      step(registers[instruction.result].data, registers, instruction.arguments, run.count);
    }
    run.weights = from_start(block.weights);
    run.upstream = from_start(block.upstream);
    run.values = from_start(block.values);
    run.inputs[0] = registers[program.results[0]].data;
    Totals found = kNoTotals;
    for (int p = 0; p < (differentiates ? job.output_count : 1); ++p) {
      run.inputs[1] = registers[program.results[differentiates ? 1 + p : 0]].data;
      run.grads[0] = from_start(block.grads[p]);
      run.curvatures[0] = from_start(block.curvatures[p]);
      found.value = Elementwise<Computed, T>::evaluate(run);
    }
    tally.add(found);
  }
  return tally.totals().value;
}

Totals evaluate_formula(const Pass& pass) {
  const double cost = 0.1 + 0.04 * steps_for(pass.job.want, pass.job.settings->program);
  return evaluate_blocks(
      pass, {.in_float = evaluate<float>, .in_double = evaluate<double>, .cost = cost});
}

constexpr Loop kFormulaLoop = {Subnormals::kKeep, weigh_all, evaluate_formula};

}  // namespace

KernelEntry formula_kernel() {
  const Signature signature = {
      .name = "formula",
      .operands = {{.name = "output", .repeats = true}, {.name = "target", .role = Role::kTarget}},
      .options = {.program = "program"}};
  return {.signature = signature,
          .run = run_loop<kFormulaLoop>,
          .after_layer = run_after_layer<kFormulaLoop>};
}

OperationEntry formula_operation(int code) {
  if (code >= std::ssize(kOperations)) return {nullptr, 0};
  return {kOperations[code].name, kOperations[code].arity};
}

}  // namespace fusedloss
