#include "bindings/array.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

#include "runtime/platform.hpp"

namespace fusedloss {
namespace {

using Api = py::detail::npy_api;

constexpr Dtype kFloat32 = {Type::kFloat32, 4}, kFloat64 = {Type::kFloat64, 8};

// Held for the life of the process.
py::handle python_as_array, python_refuse_autograd, shares_memory, ndarray_fill;
py::handle float32_dtype, float64_dtype, raw_bfloat16_dtype;
py::handle dtypes[int(Type::kUInt64) + 1];  // in the order of Type

// ml_dtypes registers its types at run time, so they have no fixed number.
bool is_bfloat16(const py::dtype& dtype) {
  const PyObject* const scalar = py::detail::array_descriptor_proxy(dtype.ptr())->typeobj;
  const char* const name = reinterpret_cast<const PyTypeObject*>(scalar)->tp_name;
  return dtype.is(raw_bfloat16_dtype) || std::strcmp(name, "ml_dtypes.bfloat16") == 0 ||
         std::strcmp(name, "bfloat16") == 0;
}

// Nothing for a dtype that the kernels do not read. Only its number tells: other packages give
// their types the letters and kinds of NumPy's own.
std::optional<Dtype> dtype_of(py::handle array) {
  constexpr int kHalf = 23;
  PyObject* const descr = py::detail::array_proxy(array.ptr())->descr;
  const auto dtype = py::reinterpret_borrow<py::dtype>(descr);
  const int number = dtype.num(), size = dtype.itemsize();
  const auto as = [&](Type type) { return Dtype{type, size, dtype.byteorder() == '>'}; };
  if (number >= Api::NPY_BYTE_ && number <= Api::NPY_ULONGLONG_) {
    const Type one_byte = dtype.kind() == 'i' ? Type::kInt8 : Type::kUInt8;
    return as(Type(int(one_byte) + std::countr_zero(unsigned(size))));
  }
  switch (number) {
    case Api::NPY_BOOL_: return as(Type::kBool);
    case kHalf: return as(Type::kFloat16);
    case Api::NPY_FLOAT_: return as(Type::kFloat32);
    case Api::NPY_DOUBLE_: return as(Type::kFloat64);
  }
  if (is_bfloat16(dtype)) return as(Type::kBFloat16);
  return std::nullopt;
}

std::string dtype_text(py::handle array) {
  return text_of(py::detail::array_proxy(array.ptr())->descr, PyObject_Str);
}

Array create(py::handle descr, Dtype dtype, int axes, const Py_intptr_t* extents,
             const Py_intptr_t* like_strides) {
  int order[kMaxAxes], count = 0;
  Py_intptr_t strides[kMaxAxes];
  bool empty = false;
  for (int axis = 0; axis < axes; ++axis) {
    strides[axis] = dtype.item_size;
    empty |= extents[axis] == 0;
    if (extents[axis] > 1) order[count++] = axis;
  }
  order_by_stride(order, count, like_strides);
  for (int i = count - 2; i >= 0; --i)
    strides[order[i]] = strides[order[i + 1]] * extents[order[i + 1]];
  const bool c_order = empty || std::is_sorted(order, order + count);
  const Api& api = Api::get();
  PyObject* const object = or_park([&] {
    return api.PyArray_NewFromDescr_(api.PyArray_Type_, descr.inc_ref().ptr(), axes, extents,
                                     c_order ? nullptr : strides, nullptr, 0, nullptr);
  });
  return {.object = Reference::steal(object), .dtype = dtype, .weak = false};
}

// The bytes that an array spans; first > second if it is empty.
std::pair<const char*, const char*> span(const Array& array) {
  const char *low = array.data(), *high = low + array.dtype.item_size - 1;
  for (int axis = 0; axis < array.axes(); ++axis) {
    if (array.extent(axis) == 0) return {array.data() + 1, array.data()};
    (array.stride(axis) < 0 ? low : high) += (array.extent(axis) - 1) * array.stride(axis);
  }
  return {low, high};
}

// True if, sorted by stride, each axis steps over all the ones inside it.
bool elements_are_distinct(const Array& array) {
  int order[kMaxAxes], count = 0;
  for (int axis = 0; axis < array.axes(); ++axis) {
    if (array.extent(axis) == 0) return true;
    if (array.extent(axis) > 1) order[count++] = axis;
  }
  order_by_stride(order, count, array.fields().strides);
  for (Index inside = array.dtype.item_size; count-- > 0;) {
    const Index stride = std::abs(array.stride(order[count]));
    if (stride < inside) return false;
    inside += stride * (array.extent(order[count]) - 1);
  }
  return true;
}

}  // namespace

std::string shape_text(const Py_intptr_t* extents, int count) {
  std::string text = "(";
  for (int axis = 0; axis < count; ++axis)
    text += (axis ? ", " : "") + std::to_string(extents[axis]);
  return text + (count == 1 ? ",)" : ")");
}

void prepare_arrays() {
  const py::module_ numpy = py::module_::import("numpy");
  python_as_array = import_helper("arrays", "as_operand");
  python_refuse_autograd = import_helper("arrays", "refuse_autograd");
  raw_bfloat16_dtype = import_helper("arrays", "RAW_BFLOAT16");
  shares_memory = py::object(numpy.attr("shares_memory")).release();
  ndarray_fill = py::object(numpy.attr("ndarray").attr("fill")).release();
  float32_dtype = py::dtype::of<float>().release();
  float64_dtype = py::dtype::of<double>().release();
  const char* const names[] = {"f2", nullptr, "f4", "f8", "?",  "i1", "i2",
                               "i4", "i8",    "u1", "u2", "u4", "u8"};
  for (int i = 0; i < std::ssize(names); ++i) {
    dtypes[i] = names[i] ? py::dtype(names[i]).release() : raw_bfloat16_dtype;
  }
}

bool is_ndarray(py::handle object) { return Api::get().PyArray_Check_(object.ptr()); }

void refuse_autograd(py::handle object, Name name) {
  call_python(python_refuse_autograd, object, py::str(name.str()));
}

Array as_array(py::handle object, Name name, Autograd autograd) {
  const bool is_plain = Py_TYPE(object.ptr()) == Api::get().PyArray_Type_;
  if (is_plain &&
      py::detail::array_proxy(object.ptr())->nd <= kMaxAxes) {  // the usual types, at once
    const PyObject* const descr = py::detail::array_proxy(object.ptr())->descr;
    if (descr == float32_dtype.ptr()) return {Reference::borrow(object), kFloat32, false};
    if (descr == float64_dtype.ptr()) return {Reference::borrow(object), kFloat64, false};
  }
  if (PyFloat_CheckExact(object.ptr())) {
    Array number = allocate(Type::kFloat64, 0, nullptr, nullptr);
    *reinterpret_cast<double*>(number.data()) = PyFloat_AS_DOUBLE(object.ptr());
    number.weak = true;
    return number;
  }
  Array array{.object = Reference::borrow(object), .dtype = {}, .weak = false};
  std::optional<Dtype> dtype;
  if (is_plain) dtype = dtype_of(object);
  if (!dtype) {
    if (autograd == Autograd::kRefuse && !PyLong_CheckExact(object.ptr()))
      refuse_autograd(object, name);
    array.converted = true;
    array.object = call_python(python_as_array, object, py::str(name.str()));
    array.weak = PyLong_CheckExact(object.ptr());
    dtype = dtype_of(array.object);
  }
  if (!dtype) {
    throw py::type_error(name.str() + " must hold real numbers, but its dtype is " +
                         dtype_text(array.object));
  }
  array.dtype = *dtype;
  if (array.axes() > kMaxAxes) {
    throw py::value_error(name.str() + " has more than " + std::to_string(kMaxAxes) + " axes");
  }
  return array;
}

Array as_result(py::handle object, Name name, const Array& shaped_like) {
  if (!is_ndarray(object)) {
    throw py::type_error(name.str() + " must be a NumPy array, not " +
                         Py_TYPE(object.ptr())->tp_name);
  }
  as_array(object, name);  // rejects a masked array
  const std::optional<Dtype> dtype = dtype_of(object);
  if (!dtype || !dtype->floating()) {
    throw py::type_error(name.str() + " must be floating-point, not " + dtype_text(object));
  }
  Array array{.object = Reference::borrow(object), .dtype = *dtype, .weak = false};
  const Py_intptr_t *own = array.fields().dimensions, *wanted = shaped_like.fields().dimensions;
  if (!std::equal(own, own + array.axes(), wanted, wanted + shaped_like.axes())) {
    throw py::value_error(name.str() + " has shape " + array.shape_text() +
                          ", but its output has shape " + shaped_like.shape_text());
  }
  if (!(array.fields().flags & Api::NPY_ARRAY_WRITEABLE_))
    throw py::value_error(name.str() + " is read-only");
  if (!elements_are_distinct(array)) throw py::value_error(name.str() + " overlaps itself");
  return array;
}

Array allocate(Type type, int axes, const Py_intptr_t* extents, const Py_intptr_t* like_strides) {
  if (type == Type::kFloat32) return create(float32_dtype, kFloat32, axes, extents, like_strides);
  return create(float64_dtype, kFloat64, axes, extents, like_strides);
}

Type grad_type(const Array& output) {
  if (!output.dtype.floating()) return Type::kFloat64;
  const bool from_tensor = output.converted && output.fields().descr == raw_bfloat16_dtype.ptr();
  return output.dtype.type == Type::kFloat16 || from_tensor ? Type::kFloat32 : output.dtype.type;
}

Array allocate_grad(const Array& output) {
  const auto& like = output.fields();
  if (grad_type(output) == Type::kBFloat16) {
    return create(like.descr, output.dtype, like.nd, like.dimensions, like.strides);
  }
  return allocate(grad_type(output), like.nd, like.dimensions, like.strides);
}

py::object view_memory(Memory memory, Type type, int axes, const Py_intptr_t* extents,
                       const Py_intptr_t* strides) {
  const Api& api = Api::get();
  const Reference view = Reference::steal(
      api.PyArray_NewFromDescr_(api.PyArray_Type_, dtypes[int(type)].inc_ref().ptr(), axes, extents,
                                memory.data ? strides : nullptr, memory.data,
                                memory.data ? Api::NPY_ARRAY_WRITEABLE_ : 0, nullptr));
  if (memory.data) api.PyArray_SetBaseObject_(view.ptr(), memory.owner.inc_ref().ptr());
  return view.object();
}

void advise_huge_pages(py::handle array) {
  const auto [first, last] = span(as_array(array, {"array"}));
  if (first < last) platform::advise_huge_pages(first, last - first + 1);
}

void fill_with_zeros(const Array& array) { call_python(ndarray_fill, array.object, py::int_(0)); }

bool same_elements(const Array& a, const Array& b) {
  bool same = a.data() == b.data() && a.dtype.item_size == b.dtype.item_size;
  for (int axis = 0; axis < a.axes(); ++axis)
    same &= a.extent(axis) < 2 || a.stride(axis) == b.stride(axis);
  return same;
}

bool overlap(const Array& a, const Array& b) {
  if (!a || !b) return false;
  const auto x = span(a), y = span(b);
  if (x.first > x.second || y.first > y.second || x.second < y.first || y.second < x.first)
    return false;
  return call_python(shares_memory, a.object, b.object).cast<bool>();
}

}  // namespace fusedloss
