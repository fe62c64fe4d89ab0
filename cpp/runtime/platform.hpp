// All that depends on the operating system. The files in platform/ define it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace fusedloss::platform {

inline void after_fork_in_child(void (*handler)());

// The path of the library with this name, beside the one that this code is in.
inline std::filesystem::path sibling_library(const std::string& name);
inline void* load_symbol(const std::filesystem::path& library, const char* symbol);

// Pages that go back to the system when they are released, which malloc does not promise. Null if
// there are none.
inline void* allocate_pages(std::size_t bytes);
inline void release_pages(void* data, std::size_t bytes);
// A block of logits is tens of thousands of small pages, each a fault on first use.
inline void advise_huge_pages(const void* data, std::size_t bytes);

// A thread's first exception may allocate thread-local data, and the C library aborts if it cannot.
// So that std::bad_alloc can be thrown later, this calls `touch` to allocate that data now. It is
// false if there is too little memory to try.
inline bool prepare_to_throw(int (*touch)());

}  // namespace fusedloss::platform

#ifdef _WIN32
#include "runtime/platform/windows.hpp"
#else
#include "runtime/platform/posix.hpp"
#endif
