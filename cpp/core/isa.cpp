#include "core/isa.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>

namespace fusedloss {
namespace {

const Library* loaded = nullptr;
std::string loaded_name;

std::string own_folder() {
  Dl_info info;
  dladdr(&loaded, &info);
  const std::string path = info.dli_fname;
  return path.substr(0, path.rfind('/') + 1);
}

}  // namespace

std::vector<std::string> available_isas() {
#ifdef __x86_64__
  std::vector<std::string> names = {"baseline"};
  // These checks include the operating system's support. Every CPU with AVX2 and FMA has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
  return names;
#else
  return {"neon"};
#endif
}

void use_isa(const std::string& name) {
  const auto names = available_isas();
  if (std::find(names.begin(), names.end(), name) == names.end()) {
    std::string message = "FUSEDLOSS_ISA is '" + name + "', but this CPU can run only:";
    for (const std::string& other : names) message += " " + other;
    throw std::invalid_argument(message);
  }
  void* handle =
      dlopen((own_folder() + "libfusedloss_" + name + ".so").c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw std::runtime_error(dlerror());
  loaded = reinterpret_cast<decltype(&fusedloss_kernels)>(dlsym(handle, "fusedloss_kernels"))();
  loaded_name = name;
}

const std::string& current_isa() { return loaded_name; }

const Library& library() { return *loaded; }

}  // namespace fusedloss
