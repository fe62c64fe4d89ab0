// Working memory for a scope, from the shelf that the runtime has lent to this thread.
#pragma once

#include <new>

#include "abi.hpp"

namespace fusedloss {

// Lends the shelf's buffers, and takes them back when it goes out of scope. Scopes nest, and only
// the innermost may take.
class Scratch {
 public:
  explicit Scratch(Shelf& shelf) : shelf_(shelf), mark_(shelf.used) {}
  ~Scratch() { shelf_.used = mark_; }
  Scratch(const Scratch&) = delete;

  // Uninitialised, and never null.
  template <class T>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(count > 0 ? count * sizeof(T) : 1));
  }

  Shelf& shelf() const { return shelf_; }

 private:
  [[gnu::noinline]] void* take_bytes(Index bytes) {
    if (shelf_.used == Shelf::kBuffers) throw std::bad_alloc();
    Buffer& buffer = shelf_.buffers[shelf_.used++];
    if (bytes > buffer.bytes && !shelf_.grow(buffer, bytes)) throw std::bad_alloc();
    return buffer.data;
  }

  Shelf& shelf_;
  const int mark_;
};

}  // namespace fusedloss
