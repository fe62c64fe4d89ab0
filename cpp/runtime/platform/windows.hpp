// platform.hpp on Windows.
#pragma once

#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <system_error>

namespace fusedloss::platform {

inline void after_fork_in_child(void (*)()) {}

inline std::filesystem::path sibling_library(const std::string& name) {
  static const wchar_t anchor = 0;
  HMODULE module;
  GetModuleHandleExW(
      GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
      &anchor, &module);
  std::wstring own(32768, 0);  // the longest path
  own.resize(GetModuleFileNameW(module, own.data(), own.size()));
  return std::filesystem::path(own).replace_filename("lib" + name + ".dll");
}

inline void* load_symbol(const std::filesystem::path& library, const char* symbol) {
  const HMODULE module = LoadLibraryW(library.c_str());
  if (!module)
    throw std::system_error(GetLastError(), std::system_category(), library.filename().string());
  return reinterpret_cast<void*>(GetProcAddress(module, symbol));
}

inline void* allocate_pages(std::size_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

inline void release_pages(void* data, std::size_t) { VirtualFree(data, 0, MEM_RELEASE); }

// Large pages need a privilege that ordinary accounts lack.
inline void advise_huge_pages(const void*, std::size_t) {}

// A thread's data is allocated when the thread starts, or when a library is loaded.
inline bool prepare_to_throw(int (*)()) { return true; }

}  // namespace fusedloss::platform
