// platform.hpp on Linux and macOS.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <stdexcept>

namespace fusedloss::platform {

inline void after_fork_in_child(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

inline std::filesystem::path sibling_library(const std::string& name) {
  static const char anchor = 0;
  Dl_info info;
  dladdr(&anchor, &info);
  return std::filesystem::path(info.dli_fname).replace_filename("lib" + name + ".so");
}

inline void* load_symbol(const std::filesystem::path& library, const char* symbol) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw std::runtime_error(dlerror());
  return dlsym(handle, symbol);
}

inline void advise_huge_pages([[maybe_unused]] const void* data,
                              [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < std::size_t{4} << 20) return;
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(data),
                       slack = address % getpagesize();
  madvise(reinterpret_cast<void*>(address - slack), bytes + slack, MADV_HUGEPAGE);
#endif
}

inline void* allocate_pages(std::size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  advise_huge_pages(data, bytes);
  return data;
}

inline void release_pages(void* data, std::size_t bytes) { munmap(data, bytes); }

inline bool prepare_to_throw(int (*touch)()) {
  static const pthread_key_t prepared = [] {
    pthread_key_t key;
    pthread_key_create(&key, nullptr);
    return key;
  }();
  void* const mark = reinterpret_cast<void*>(touch);
  if (pthread_getspecific(prepared) == mark) return true;
  constexpr std::size_t kAmple = 1 << 20;
  void* probe = allocate_pages(kAmple);
  if (!probe) return false;
  release_pages(probe, kAmple);
  touch();
  return pthread_setspecific(prepared, mark) == 0;
}

}  // namespace fusedloss::platform
