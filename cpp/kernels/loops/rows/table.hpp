// A record of numbers for each row, held as one array for each field.
#pragma once

#include <bit>

#include "kernels/loops/rows/sweep.hpp"
#include "kernels/memory/scratch.hpp"

namespace fusedloss {

// A Record<F> is a struct whose fields, or those of the structs in it, are all of type F. So a
// Table<Record, T> is a Record<T*>, and `table.max[row]` is a row's maximum.
template <template <class> class Record, class T>
struct Table : Record<T*> {
  static constexpr int kFields = sizeof(Record<T*>) / sizeof(T*);
  static Index size_for(Index rows) { return kFields * round_up(rows, kRowPadding); }

  [[gnu::noinline]] Table(Scratch& scratch, Index rows)
      : Table(scratch.take<T>(size_for(rows)), rows) {}
  Table(T* data, Index rows)
      : Record<T*>(pointers(data, round_up(rows, kRowPadding))),
        data_(data),
        pitch_(round_up(rows, kRowPadding)) {}

  T* field(int number) const { return data_ + number * pitch_; }
  void clear() const { std::fill_n(data_, kFields * pitch_, 0); }
  template <class S>
  void copy(const Table<Record, S>& other) const {
    std::copy_n(other.field(0), kFields * pitch_, data_);
  }

  // The records of a register's worth of rows, in double.
  FL_INLINE Record<Vec<double>> load(Index row) const {
    std::array<Vec<double>, kFields> fields;
    FL_UNROLL for (int f = 0; f < kFields; ++f) {
      double lanes[kLanes<double>];
      FL_UNROLL for (int i = 0; i < kLanes<double>; ++i) lanes[i] = field(f)[row + i];
      fields[f] = Vec<double>::load(lanes);
    }
    return std::bit_cast<Record<Vec<double>>>(fields);
  }

  // Stores the sum of two records, field by field.
  FL_INLINE void store_sum(Index row, const Record<Vec<T>>& a, const Record<Vec<T>>& b) const {
    using Fields = std::array<Vec<T>, kFields>;
    const Fields first = std::bit_cast<Fields>(a), second = std::bit_cast<Fields>(b);
    FL_UNROLL for (int f = 0; f < kFields; ++f)(first[f] + second[f]).store(field(f) + row);
  }

 private:
  static Record<T*> pointers(T* data, Index pitch) {
    std::array<T*, kFields> all;
    for (int f = 0; f < kFields; ++f) all[f] = data + f * pitch;
    return std::bit_cast<Record<T*>>(all);
  }

  T* data_;
  Index pitch_;
};

// The table of a row loss's statistics.
template <class Loss, class T>
using StatsOf = Table<Loss::template Stats, T>;

}  // namespace fusedloss
