#include "runtime/shelves.hpp"

#include <atomic>
#include <new>

#include "runtime/platform.hpp"

namespace fusedloss {
namespace {

constexpr int kShelves = 2048;
constexpr Index kMostKept = Index{24} << 20;
// Smaller buffers come from malloc, since whole pages would waste memory and crowd the cache's
// sets.
constexpr Index kLeastPaged = Index{64} << 10;
constexpr std::align_val_t kCacheLine{64};

// There is no lock to be held across a fork. A shelf that was lent then just stays lent.
struct alignas(64) Place {
  std::atomic<bool> lent;
  Shelf shelf;
};
Place places[kShelves];
std::atomic<Index> bytes_held;

void release(Buffer& buffer) {
  if (buffer.bytes >= kLeastPaged) {
    platform::release_pages(buffer.data, buffer.bytes);
  } else {
    operator delete(buffer.data, kCacheLine);
  }
  bytes_held -= buffer.bytes;
  buffer = {};
}

bool grow(Buffer& buffer, Index bytes) {
  release(buffer);
  bytes = (bytes + 63) / 64 * 64;
  buffer.data = bytes >= kLeastPaged ? platform::allocate_pages(bytes)
                                     : operator new(bytes, kCacheLine, std::nothrow);
  if (!buffer.data) return false;
  buffer.bytes = bytes;
  bytes_held += bytes;
  return true;
}

bool borrow(Place& place) { return !place.lent.exchange(true, std::memory_order_acquire); }
void give_back(Place& place) { place.lent.store(false, std::memory_order_release); }

}  // namespace

ShelfLoan::ShelfLoan(int number) : number_(number % kShelves) {
  while (!borrow(places[number_])) number_ = (number_ + 1) % kShelves;
  places[number_].shelf.grow = grow;
}

ShelfLoan::~ShelfLoan() { give_back(places[number_]); }

Shelf& ShelfLoan::shelf() const { return places[number_].shelf; }

void trim_shelves() {
  for (Place& place : places) {
    if (bytes_held.load(std::memory_order_relaxed) <= kMostKept) return;
    if (!borrow(place)) continue;
    for (Buffer& buffer : place.shelf.buffers) {
      if (buffer.data) release(buffer);
    }
    give_back(place);
  }
}

}  // namespace fusedloss
