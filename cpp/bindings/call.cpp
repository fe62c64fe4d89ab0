#include "bindings/call.hpp"

#include "bindings/execute.hpp"
#include "bindings/faults.hpp"

namespace fusedloss {
namespace {

// Held for the life of the process.
py::handle fraction_type, split_fraction;

Scaled as_normalizer(py::handle object) {
  Scaled number = {0, 0};
  if (fraction_type.is(py::type::handle_of(object))) {  // which may lie beyond the range of a float
    const auto parts = call_python(split_fraction, object).cast<std::pair<double, int>>();
    number = {parts.first, parts.second};
  } else {
    number.mantissa = or_park([&] { return PyFloat_AsDouble(object.ptr()); });
  }
  if (number.mantissa == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    throw py::type_error("normalizer must be a number, not " + text_of(object));
  }
  if (number.mantissa >= 0 && number.mantissa < kInf) return number;
  throw py::value_error("normalizer must be finite and not negative, not " +
                        text_of(object, PyObject_Str));
}

void set_data(View& view, const Array& array) {
  view.data = array.data();
  view.type = array.dtype.type;
  view.swapped = array.dtype.swapped;
  view.item_size = array.dtype.item_size;
}

}  // namespace

void prepare_calls() {
  fraction_type = import_helper("totals", "Fraction");
  split_fraction = import_helper("totals", "split_fraction");
}

Call::Call(const Kernel& kernel, Want want, py::handle outputs, py::handle target,
           py::handle sample_weight, Autograd autograd)
    : arguments_(kernel, outputs, target, sample_weight, autograd) {
  const Results& results = kernel.signature().results;
  const char* const missing = want == Want::kValue && !results.value           ? "value"
                              : want == Want::kGrad && !results.grad           ? "gradient"
                              : want == Want::kCurvature && !results.curvature ? "curvature"
                                                                               : nullptr;
  if (missing) {
    py::set_error(PyExc_NotImplementedError, (kernel.title + " has no " + missing).c_str());
    throw py::error_already_set();
  }
  job_.settings = &kernel.settings;
  job_.want = want;
  job_.in_place = job_.divides_by_weight = false;
  job_.divisor = {1, 0};
  job_.statistic_count = 0;
}

void Call::reduce(py::handle reduction, py::handle normalizer) {
  const auto is = [&](const char* word) {
    return PyUnicode_Check(reduction.ptr()) &&
           PyUnicode_CompareWithASCIIString(reduction.ptr(), word) == 0;
  };
  if (is("mean")) {
    job_.divides_by_weight = normalizer.is_none();
    if (normalizer.is_none()) return;
    const bool plain = PyFloat_Check(normalizer.ptr()) || PyLong_Check(normalizer.ptr());
    if (!plain && arguments_.autograd == Autograd::kRefuse)
      refuse_autograd(normalizer, {"normalizer"});
    job_.divisor = as_normalizer(normalizer);
    return;
  }
  keeps_values_ = is("none");
  if (!keeps_values_ && !is("sum")) {
    throw py::value_error("reduction must be 'mean', 'sum' or 'none', not " + text_of(reduction));
  }
  if (!normalizer.is_none()) throw py::value_error("normalizer applies only to reduction='mean'");
}

void Call::set_upstream(py::handle upstream) {
  if (!upstream.is_none()) upstream_ = arguments_.take_per_sample(upstream, {"upstream"});
}

py::list Call::make_statistics(const std::vector<int>& wanted) {
  const Results& results = arguments_.kernel.signature().results;
  job_.statistic_count = results.statistic_count;
  statistics_.grow_to(results.statistic_count);
  py::list arrays;
  for (const int number : wanted) {
    if (number < 0 || number >= results.statistic_count) throw py::index_error("no such statistic");
    Array& array = number == 0 ? values_ : statistics_[number];
    array =
        allocate_per_sample(arguments_.promotes_to_double() || results.statistics[number].is_whole);
    arrays.append(array.object.object());
  }
  return arrays;
}

void Call::set_statistics_upstream(const py::tuple& upstreams) {
  const Results& results = arguments_.kernel.signature().results;
  job_.statistic_count = results.statistic_count;
  statistics_.grow_to(results.statistic_count);
  for (int number = 0; number < std::min<int>(upstreams.size(), results.statistic_count);
       ++number) {
    if (upstreams[number].is_none() || !results.statistics[number].has_grad) continue;
    (number == 0 ? upstream_ : statistics_[number]) =
        arguments_.take_per_sample(upstreams[number], {"upstream"});
  }
}

unsigned Call::wanted_members(py::handle wrt) const {
  if (wrt.is_none()) return ~0u;
  const auto message = [&] {
    return "wrt must be a tuple of positions in the tuple of outputs, but it is " + text_of(wrt);
  };
  PyObject* const sequence = or_park([&] { return PySequence_Fast(wrt.ptr(), ""); });
  if (!sequence) {
    PyErr_Clear();
    throw py::type_error(message());
  }
  const Reference owner = Reference::steal(sequence);
  unsigned wanted = 0;
  for (Index i = 0; i < PySequence_Fast_GET_SIZE(sequence); ++i) {
    PyObject* const item = PySequence_Fast_GET_ITEM(sequence, i);
    const Index p = or_park([&] { return PyNumber_AsSsize_t(item, nullptr); });
    if (p < 0 || p >= arguments_.outputs.size()) {
      PyErr_Clear();
      throw py::value_error(message());
    }
    if (arguments_.packed)
      throw py::value_error("wrt needs the outputs as a tuple, not as one array");
    wanted |= 1u << p;
  }
  return wanted;
}

py::object Call::make_grads(py::handle wrt, py::handle out) {
  const unsigned wanted = wanted_members(wrt);
  if (wanted == 0) job_.want = Want::kValue;
  return make_results(grads_, wanted, out, job_.want == Want::kCurvature ? "out[0]" : "out");
}

py::object Call::make_curvatures(py::handle out) {
  return make_results(curvatures_, ~0u, out, "out[1]");
}

py::object Call::make_results(Members& results, unsigned wanted, py::handle out, const char* base) {
  const int members = arguments_.outputs.size();
  results.grow_to(members);
  const auto make = [&](int p, py::handle given) -> py::object {
    const Array& output = arguments_.outputs[p];
    const bool is_sparse = p == kHidden && arguments_.sparse.values;
    if (!(wanted >> p & 1) || !output || is_sparse || arguments_.is_of_target(p)) return py::none();
    if (given.is_none()) {
      results[p] = allocate_grad(output);
    } else {
      const Name name{base, arguments_.is_tuple ? p : -1};
      Array result = as_result(given, name, output);
      check_overlap(result, p, name, &results == &grads_);
      results[p] = std::move(result);
    }
    return results[p].object.object();
  };
  if (!arguments_.is_tuple) return make(0, out);

  if (!out.is_none() && (!PyTuple_Check(out.ptr()) || PyTuple_GET_SIZE(out.ptr()) != members)) {
    throw py::type_error(base + (" must be a tuple of " + std::to_string(members)) +
                         " arrays, like the outputs");
  }
  py::tuple all(members);
  for (int p = 0; p < members; ++p)
    all[p] = make(p, out.is_none() ? out : py::handle(PyTuple_GET_ITEM(out.ptr(), p)));
  return all;
}

void Call::check_overlap(const Array& result, int member, Name name, bool may_replace) {
  const auto forbid = [&](const Array& other, Name other_name) {
    if (!overlap(result, other)) return;
    throw py::value_error(name.str() + " overlaps " + other_name.str() +
                          ". A gradient may share memory only with exactly its own output");
  };
  forbid(arguments_.target, arguments_.target_name());
  forbid(arguments_.weight, {"sample_weight"});
  forbid(upstream_, {"upstream"});
  for (int p = 0; p < arguments_.outputs.size(); ++p) {
    if (may_replace && p == member && same_elements(result, arguments_.outputs[p])) {
      job_.in_place = true;
    } else {
      forbid(arguments_.outputs[p], arguments_.output_name(p));
    }
    forbid(grads_[p], {"another array in out"});
    if (curvatures_.has(p)) forbid(curvatures_[p], {"another array in out"});
  }
}

// A Python number never promotes the results, but it must not be lost to the arithmetic. The first
// output is compared with the target, so there every digit counts.
bool Call::has_number_beyond_float() const {
  for (int p = 0; p < arguments_.outputs.size(); ++p) {
    const Array& output = arguments_.outputs[p];
    if (!output || !output.weak) continue;
    const double x = output.dtype.floating() ? *reinterpret_cast<const double*>(output.data())
                                             : *reinterpret_cast<const Index*>(output.data());
    if (too_extreme_for_float(x) || (p == 0 && static_cast<float>(x) != x)) return true;
  }
  return false;
}

void Call::describe(View& view, const Array& array, int core_axis) {
  view.data = nullptr;
  if (!array) return;
  set_data(view, array);
  layout_.add(view, Axes(array, core_axis));
}

void Call::describe_members(View* views, const Members& arrays) {
  for (int p = 0; p < job_.output_count; ++p) {
    const int member = job_.packed ? 0 : p;
    View& view = views[p];
    view.data = nullptr;
    if (!arrays.has(member)) continue;
    const Array& array = arrays[member];
    if (const Operand& operand = arguments_.operand(p); operand.shared) {
      set_data(view, array);
      view.strides[0] = array.stride(0);
      view.column_stride = operand.core[1] ? array.stride(1) : view.item_size;
    } else {
      describe(view, array, arguments_.core_axis_of(member));
      if (job_.packed) view.data += p * view.column_stride;
      view.summed = view.broadcast && &arrays != &arguments_.outputs;
    }
  }
}

// The array whose order in memory the results and the loop follow.
const Axes& Call::leader(const Axes& first) const {
  return first.scalar() ? arguments_.samples : first;
}

Array Call::allocate_per_sample(bool wide) const {
  const Axes first(arguments_.outputs[0], arguments_.core_axis);
  const Axes &samples = arguments_.samples, &like = leader(first);
  Py_intptr_t strides[kMaxAxes];
  for (int axis = 0; axis < samples.count; ++axis) strides[axis] = like.stride(axis);
  return allocate(wide ? Type::kFloat64 : Type::kFloat32, samples.count, samples.extents, strides);
}

void Call::describe_job() {
  const bool wide =
      arguments_.promotes_to_double() || (keeps_values_ && job_.want == Want::kWeight);
  job_.in_double = wide || arguments_.kernel.in_double || has_number_beyond_float();
  job_.packed = arguments_.packed;
  job_.target_count = arguments_.kernel.target_count;
  const bool has_target_layer = arguments_.kernel.has_target_layer();
  job_.output_count = has_target_layer ? kTargetBias + 1 : arguments_.kernel.output_names.size();
  job_.outputs[kOffset].data = job_.grads[kOffset].data = nullptr;  // which classes never have
  job_.columns = arguments_.dimension(*arguments_.operand(0).core);
  job_.classes = arguments_.dimension('K');
  job_.sparse = arguments_.sparse;
  job_.layer_outputs = job_.classes ? job_.classes : arguments_.kernel.layer_outputs;
  job_.weight_rows = job_.classes ? job_.classes : arguments_.dimension('R');

  job_.sparse_target = arguments_.sparse_target;
  job_.target_columns = arguments_.dimension('E');
  // A float counts classes exactly only so far.
  job_.in_double |= job_.statistic_count && job_.classes > 1 << 24;

  if (keeps_values_) values_ = allocate_per_sample(wide);
  const int target_axis = arguments_.target ? arguments_.target_core_axis() : -1;
  describe(job_.target, arguments_.target, target_axis);
  describe(job_.weight, arguments_.weight);
  describe(job_.upstream, upstream_);
  describe(job_.values, values_);
  for (int i = 0; i < job_.statistic_count; ++i) describe(job_.statistics[i], statistics_[i]);
  describe_members(job_.outputs, arguments_.outputs);
  describe_members(job_.grads, grads_);
  describe_members(job_.curvatures, curvatures_);
  layout_.number(job_.position, arguments_.counted_axis(), job_.columns);
  const Axes first(arguments_.outputs[0], arguments_.core_axis);
  layout_.arrange(leader(first), job_);
}

Outcome Call::run(int threads) {
  // With nothing to divide by, the input is still checked, as for any empty mean.
  const bool divisor_is_zero = job_.divisor.mantissa == 0;
  describe_job();
  if (divisor_is_zero) {
    job_.want = Want::kValue;
    job_.divisor = {1, 0};
    for (View& grad : job_.grads) grad.data = nullptr;
  }

  Outcome outcome = {.value = 0, .sum = {0, 0}, .weight = {0, 0}, .fault = {Argument::kNone, 0, 0}};
  if (job_.samples > 0) {
    const bool brief = !arguments_.kernel.shares_outputs &&
                       job_.samples * std::max<Index>(job_.columns, 1) <= 4096;
    outcome = execute(arguments_.form->run(), job_, threads, brief);
  }
  if (outcome.fault.argument != Argument::kNone) raise_fault(arguments_, outcome.fault);

  const bool no_weight = job_.divides_by_weight && outcome.weight.mantissa == 0;
  if (job_.samples > 0 && !divisor_is_zero && !no_weight) return outcome;
  // With nothing to add up or to divide by, the results are 0 whatever the outputs hold.
  outcome.value = 0;
  for (int p = 0; p < arguments_.outputs.size(); ++p) {
    if (grads_.has(p)) fill_with_zeros(grads_[p]);
    if (curvatures_.has(p)) fill_with_zeros(curvatures_[p]);
  }
  return outcome;
}

py::object Call::value(const Outcome& outcome) const {
  return keeps_values_ ? values_.object.object() : py::float_(outcome.value);
}

}  // namespace fusedloss
