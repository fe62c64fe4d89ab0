// All that the bindings and the kernel libraries share: plain structs and function pointers.
// Nothing here has code, so nothing built for one instruction set can reach another.
#pragma once

#include <cstdint>
#include <limits>

namespace fusedloss {

using Index = std::int64_t;

constexpr int kMaxAxes = 32;
constexpr int kMaxOutputs = 32;  // of a kernel; a loss has half as many, to leave room for a vector
constexpr int kMaxTargets = 16;  // columns of data for one sample
constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// ---- What a kernel takes: its signature, like that of a generalised ufunc.

// The values that an operand may hold in a sample that counts.
struct Support {
  // Completes "it must ...", with {last} for the last class. Null if no value is an error.
  const char* rule = nullptr;
  double low = -kInf, high = kInf;
  bool low_open = false, high_open = false;
  bool allows_nan = true;
};

enum class Role { kOutput, kTarget };

enum class Content {
  kReal,           // takes part in the promotion to float64
  kClass,          // never promotes
  kProbabilities,  // never promotes, and must be floating-point
};

struct Operand {
  const char* name = nullptr;  // null past the last operand
  Role role = Role::kOutput;
  const char* core = "";  // the letter of each axis that belongs to one sample
  bool shared = false;    // it has no axes but those, and serves every sample
  bool optional = false;
  bool repeats = false;  // it stands for as many outputs as the loss names
  Content content = Content::kReal;
  Support support = {};
  int columns = 1;  // of a target; more than one lie along a last axis
};

// The length of the core axes that have one letter. Labels count along the one called K.
struct Dimension {
  char letter = 0;
  Index least = 0;
  const char* requirement = "";  // completes "the loss needs ...", if it is shorter than that
  const char* advice = "";
};

// The options of a kernel, by name.
struct OptionNames {
  const char* numbers = "";         // separated by commas, in the order of Settings::numbers
  const char* per_class = nullptr;  // None, or a weight for each class
  const char* axis = nullptr;       // the position of the samples' core axis; by default, the last
  const char* program = nullptr;
};

constexpr int kMaxStatistics = 6;

// A number for each sample.
struct Statistic {
  const char* name;
  bool has_grad = false, is_whole = false;
};

// What a kernel can compute, by name. Null if it cannot.
struct Results {
  const char* value = "value";            // one number for each sample
  const char* grad = "grad";              // an array like each output
  const char* curvature = "curvature";    // another such array
  const Statistic* statistics = nullptr;  // the first of them is the value
  int statistic_count = 0;
};

struct Signature {
  const char* name;  // kernels of one name are the forms of a loss, told apart by their target
  Operand operands[7];
  Dimension dimensions[3] = {};
  OptionNames options = {};
  Results results = {};
};

// ---- What a loss object fixes.

// One step of a formula: registers[result] = operations[operation](registers[arguments]...).
struct Instruction {
  std::int32_t operation, result, arguments[3];
};

// Registers hold the target's columns, the outputs, the constants and then temporaries.
struct Program {
  const Instruction* instructions;
  const double* constants;
  const std::int32_t* results;  // the registers of the value and of each gradient
  int value_length;             // the value needs only this many instructions
  int length, constant_count, register_count;
  // The first so many instructions read the target alone, and leave a 1 in that register where it
  // is outside the support. 0 if the formula has none.
  int check_length, check_register;
};

// The true weights are these times 2^exponent, so that sums of these stay in range.
struct ClassWeights {
  const double* as_double;  // null: every weight is 1
  const float* as_float;
  double mean;
  int exponent;
};

// The error that a product with many classes may have. kByWeight is kHigh for a 16-bit weight.
enum class Precision { kByWeight, kHighest, kHigh, kMedium };

// What a booster's trees fit in the place of an output, which is start + scale raw, or the
// exponential of that. The gradient and the curvature become those in that sum, times these
// factors.
struct Rescaling {
  double start, scale;
  double is_logarithm;  // 1 or 0
  double grad_factor, curvature_factor;
  double longest_step;  // the curvature is raised until the Newton step is no longer
};

struct Settings {
  const double* numbers;  // a kernel reads them as a struct with the names of its signature
  ClassWeights class_weights;
  Program program;
  Precision precision;
  const Rescaling* rescalings;  // null, or one for each output of an element-wise loss, in double
  int offset_output;            // which of a layer's outputs gets the offset
};

// ---- One call.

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

// One array, laid over the samples. Strides are in bytes, and 0 along a broadcast axis. A shared
// operand is laid over its own first axis instead.
struct View {
  char* data;  // null: the call has no such array
  Type type;
  bool swapped;         // the bytes are in the other order
  bool flat;            // the innermost stride steps through all the samples
  bool broadcast;       // it has a length of 1 along an axis where the samples have more
  bool summed;          // the gradient of a broadcast output
  bool has_rows;        // it has a core axis
  int item_size;        // in bytes
  Index column_stride;  // along that axis
  Index strides[kMaxAxes];
};

// A matrix as SciPy's CSR format holds it.
struct CompressedRows {
  const void* values;  // null: the matrix is dense
  const void *columns, *starts;
  Index count;                     // of the values
  bool wide_values, wide_indices;  // of 64 bits, and not 32
};

// mantissa 2^exponent, for a total that may lie beyond the range of a double.
struct Scaled {
  double mantissa;
  int exponent;
};

enum class Want { kWeight, kValue, kGrad, kCurvature };

struct Job {
  const Settings* settings;
  Want want;
  bool in_double;
  bool packed;             // the outputs are the columns of one array, and so are the gradients
  bool in_place;           // a gradient overwrites its output, so bad input must be found first
  bool divides_by_weight;  // the value and the gradient are divided by the total weight,
  Scaled divisor;          // or else by this positive number
  int output_count;
  int target_count;  // of the numbers in a sample's target, unless it is a row of classes
  Index samples;
  Index columns;                     // the length of the first output's core axis
  Index classes;                     // the dimension K
  Index layer_outputs, weight_rows;  // of a linear layer, whose last outputs may be a bias alone
  CompressedRows sparse;             // the layer's input, if it is sparse
  Index target_columns;              // the same two for the input of a layer that gives the target
  CompressedRows sparse_target;
  Shape shape;
  View target, weight;
  View values;    // each sample's weighted loss or, for Want::kWeight, what it counts in a mean
  View upstream;  // multiplies each sample's gradient; of either sign, and never a mask
  // The statistics after the first, which is the value. For a gradient, their upstream gradients.
  int statistic_count;  // 0 unless the call is for them
  View statistics[kMaxStatistics];
  // With no data: its strides give a sample's position in the caller's C order.
  Shape position_shape;
  View position;
  View outputs[kMaxOutputs], grads[kMaxOutputs], curvatures[kMaxOutputs];
};

// In the order in which faults are reported.
enum class Argument { kSparseIndex, kSparseTargetIndex, kWeight, kTarget, kLastOutput, kNone };

// A value that breaks the rule of its operand.
struct Fault {
  Argument argument;
  Index position;
  double value;
};

struct Outcome {
  double value;  // after the division
  Scaled sum, weight;
  Fault fault;
};

enum class Status { kDone, kInterrupted, kOutOfMemory };

// ---- What the runtime lends to a kernel.

// Uninitialised bytes that start on a cache line.
struct Buffer {
  void* data;
  Index bytes;
};

// Working memory for one thread at a time. It outlives the call, so a small one allocates nothing.
struct Shelf {
  static constexpr int kBuffers = 96;
  bool (*grow)(Buffer&, Index bytes);  // false if there is no memory
  int used;
  Buffer buffers[kBuffers];
};

// run(context, i, shelf) for i in [0, count).
struct Tasks {
  void (*run)(void* context, Index i, Shelf&);
  void* context;
  Index count;
  double nanoseconds;  // an estimate of them all on one thread
  Index most_threads;
};

struct Runtime {
  void (*parallel_for)(Runtime*, const Tasks&);  // skips the rest once the call is interrupted
  bool (*interrupted)(Runtime*);
  Shelf* shelf;  // the caller's
};

// ---- A kernel library.

// The outputs of a loss after a linear layer. If its target is logits, a second layer gives those:
// the target is that layer's input, and its weight and bias travel as outputs with no gradient.
enum { kHidden, kWeight, kBias, kOffset, kTargetWeight, kTargetBias };

using Run = Status (*)(const Job&, Runtime&, Outcome&);

struct KernelEntry {
  Signature signature;
  Run run;
  // The variants, or null. The bindings derive their signatures.
  Run after_layer = nullptr;  // the loss of a linear layer's outputs
  // The gradient times a vector, whose members come before the outputs. So its own gradient, in the
  // outputs, is the Hessian times that vector.
  Run along_vector = nullptr;
  Run along_vector_after_layer = nullptr;  // the layer gives the vector and the outputs alike
};

struct OperationEntry {
  const char* name;  // null past the last
  int arity;
};

struct Library {
  const KernelEntry* kernels;
  int kernel_count;
  OperationEntry (*operation)(int);
  int (*count_exceptions)();  // in flight on this thread; a library may have a C++ runtime of its
                              // own
};

}  // namespace fusedloss

#ifdef _WIN32
#define FL_EXPORT __declspec(dllexport)
#else
#define FL_EXPORT __attribute__((visibility("default")))
#endif

// The one symbol that a kernel library exports.
extern "C" FL_EXPORT const fusedloss::Library* fusedloss_kernels();
