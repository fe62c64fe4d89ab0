// All that the core and the kernel libraries share: plain structs and function pointers.
// Nothing here has code, so nothing built for one instruction set can reach another.
#pragma once

#include <cstdint>

namespace fusedloss {

using Index = std::int64_t;

constexpr int kMaxAxes = 32;
constexpr int kMaxOutputs = 16;
constexpr int kMaxOptions = 4;

// clang-format off
enum class Type : std::uint8_t {
  kFloat16, kBFloat16, kFloat32, kFloat64,
  kBool, kInt8, kInt16, kInt32, kInt64, kUInt8, kUInt16, kUInt32, kUInt64
};
// clang-format on

// The samples of a call, outermost axis first. There is always at least one axis.
struct Shape {
  int axes;
  Index extent[kMaxAxes];
};

// One array, laid over the samples. Strides are in bytes, and 0 along a broadcast axis.
struct View {
  char* data;  // null: the call has no such array
  Type type;
  bool swapped;         // the bytes are in the other order
  bool flat;            // the innermost stride steps through all the samples
  bool summed;          // the gradient of a broadcast output
  int item_size;        // in bytes
  Index column_stride;  // along a sample's row, if it has one
  Index strides[kMaxAxes];
};

// One step of a formula: registers[result] = operations[operation](registers[arguments]...).
struct Instruction {
  std::int32_t operation, result, arguments[3];
};

// Registers hold the target, the outputs, the constants and then temporaries.
struct Program {
  const Instruction* instructions;
  const double* constants;
  const std::int32_t* results;  // the registers of the value and of each gradient
  int value_length;             // the value needs only this many instructions
  int length, constant_count, register_count;
};

// What a loss object fixes.
struct Settings {
  double options[kMaxOptions];
  double ignore_index;
  const double* class_weights;  // null: none
  const float* class_weights_as_float;
  Program program;
};

enum class Want { kWeight, kValue, kGrad, kCurvature };

struct Job {
  const Settings* settings;
  Want want;
  bool in_double;
  bool probabilities;  // the target has a row for each sample
  bool packed;         // the outputs are the columns of one array, and so are the gradients
  double divisor;      // of the value and the gradient; 0: the sum of the weights
  int output_count;
  Index samples, columns, classes;  // classes differs from columns in linear cross-entropy only
  Shape shape;
  View target, weight, values;
  // With no data: its strides give a sample's position in the caller's C order.
  Shape rank_shape;
  View rank;
  View outputs[kMaxOutputs], grads[kMaxOutputs], curvatures[kMaxOutputs];
};

// In the order in which faults are reported.
enum class Argument { kWeight, kTarget, kLastOutput, kNone };

struct Fault {
  Argument argument;
  Index rank;
  double value;
};

struct Totals {
  double value, weight;
  Fault fault;
};

enum class Status { kDone, kInterrupted, kOutOfMemory };

// What the core lends to a kernel for one call.
struct Runtime {
  // Runs task(context, i) for i in [0, count), unless the call is interrupted. `nanoseconds`
  // estimates the whole on one thread.
  void (*parallel_for)(Runtime*, Index count, double nanoseconds, void (*task)(void*, Index),
                       void* context);
  bool (*interrupted)(Runtime*);
};

// How a kernel's arguments are shaped.
enum class Family { kElementwise, kCrossEntropy, kLinear, kMixture, kRowToRow, kRowToValue };

struct KernelEntry {
  const char* name;
  Family family;
  const char* support;  // completes "target must be ..."
  bool class_target;    // the target never promotes the arithmetic
  Status (*run)(const Job&, Runtime&, Totals&);
};

struct Library {
  const KernelEntry* kernels;
  int kernel_count;
  const char* (*operation_name)(int);  // null past the last
};

}  // namespace fusedloss

// The one symbol that a kernel library exports.
extern "C" __attribute__((visibility("default"))) const fusedloss::Library* fusedloss_kernels();
