#include "runtime/isa.hpp"

#include <algorithm>
#include <stdexcept>

#include "runtime/cpu.hpp"
#include "runtime/platform.hpp"

namespace fusedloss {
namespace {

const Library* loaded = nullptr;
std::string loaded_name;

std::filesystem::path path_of(const std::string& isa) {
  return platform::sibling_library("fusedloss_" + isa);
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names = supported_isas();
  std::erase_if(names,
                [](const std::string& isa) { return !std::filesystem::exists(path_of(isa)); });
  if (names.empty()) throw std::runtime_error("this build has no kernels that this CPU can run");
  return names;
}

void use_isa(const std::string& name) {
  const auto names = available_isas();
  if (std::find(names.begin(), names.end(), name) == names.end()) {
    std::string message = "FUSEDLOSS_ISA is '" + name + "', but this CPU and build have only:";
    for (const std::string& other : names) message += " " + other;
    throw std::invalid_argument(message);
  }
  void* const entry = platform::load_symbol(path_of(name), "fusedloss_kernels");
  loaded = reinterpret_cast<decltype(&fusedloss_kernels)>(entry)();
  loaded_name = name;
}

const std::string& current_isa() { return loaded_name; }

const Library& library() { return *loaded; }

}  // namespace fusedloss
