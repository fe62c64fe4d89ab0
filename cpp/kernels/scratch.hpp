// Working memory that each thread keeps between calls, so that a small call allocates nothing.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>
#include <vector>

#include "abi.hpp"

namespace fusedloss {

// Uninitialised bytes that start on a cache line.
class Buffer {
 public:
  template <class T>
  T* reserve(Index count) {
    const std::size_t bytes = count * sizeof(T);
    if (bytes > size_) {
      data_.reset(::operator new(bytes, kLine));
      size_ = bytes;
#ifdef MADV_HUGEPAGE
      // A block of logits is tens of thousands of small pages, each a fault on first use.
      constexpr std::uintptr_t kHuge = 1 << 21;
      const auto start =
          (reinterpret_cast<std::uintptr_t>(data_.get()) + kHuge - 1) / kHuge * kHuge;
      if (bytes >= 4 * kHuge) madvise(reinterpret_cast<void*>(start), bytes - kHuge, MADV_HUGEPAGE);
#endif
    }
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr std::align_val_t kLine{64};
  struct Free {
    void operator()(void* data) const { ::operator delete(data, kLine); }
  };
  std::unique_ptr<void, Free> data_;
  std::size_t size_ = 0;
};

// Lends the thread's buffers, and takes them back when it goes out of scope.
class Scratch {
 public:
  Scratch() : shelf_(shelf()), mark_(shelf_.used) {}
  ~Scratch() { shelf_.used = mark_; }
  Scratch(const Scratch&) = delete;

  template <class T>
  T* take(Index count) {
    if (shelf_.used == shelf_.buffers.size()) shelf_.buffers.emplace_back();
    return shelf_.buffers[shelf_.used++].reserve<T>(count);
  }

 private:
  struct Shelf {
    std::vector<Buffer> buffers;
    std::size_t used = 0;
  };
  static Shelf& shelf() {
    thread_local Shelf shelf;
    return shelf;
  }
  Shelf& shelf_;
  std::size_t mark_;
};

}  // namespace fusedloss
