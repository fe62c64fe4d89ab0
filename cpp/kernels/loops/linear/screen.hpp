// Logits for a softmax over many classes, at less than the price of a float product.
//
// Every class is estimated in integers. A logit is computed again in float if its probability times
// its error is too large, which holds for about one class in a hundred. The errors of the others
// are added up as they go by, and a block whose total is beyond the tolerance is left to float.
//
// Probabilities here are shares of the classes other than the label, so that a confident row keeps
// its digits. Their sum is not known beforehand, so a few likely classes give a lower bound on it.
#pragma once

#include "kernels/loops/linear/estimates.hpp"
#include "kernels/loops/linear/marks.hpp"
#include "kernels/loops/linear/sizes.hpp"
#include "kernels/loops/rows/table.hpp"

namespace fusedloss {

// What a loss does with its logits.
struct LabelledSoftmax {
  const double* labels;
  double temperature, softcap;  // a softcap of 0 is none
  bool orders = false;          // it finds the likeliest class, or the label's rank
  bool weighs_gaps = false;     // it takes the entropy, where an unlikely class counts by its gap
  bool averages = false;        // it takes the mean logit of the unmasked classes
  bool weighs_classes = false;  // in that mean
};

// It exists only where there are integer dot products.
class Screen;

#ifdef FL_INTEGER_DOTS
class Screen {
 public:
  // Whether the job allows it, and has the CPU and the shape to gain by it.
  static bool suits(const Job& job);

  Screen(const Job& job, const Schedule& schedule, const LinearSizes<float>& sizes,
         Scratch& scratch);

  // False if float will be faster for this block, or is needed.
  bool begin(Matrix<float> hidden, const LabelledSoftmax& softmax);

  // One task's share of the classes.
  class Part {
   public:
    Part(const Screen& screen, Index number, Scratch& scratch);
    void fill(const LogitTile<float>& tile) const;

   private:
    friend Screen;
    template <class F>
    struct Tail {
      F shares;    // of the classes other than the label
      F coherent;  // the errors from rounding the row, added as if they all had one sign
      F variance;  // of all the errors, added as if they were independent
    };

    Matrix<float> estimate(const Index* classes, Index count, Scratch& scratch) const;
    void mark_doubtful(Matrix<float> logits, Index first_row) const;
    void recompute(Matrix<float> logits, Matrix<float> weights, Index first_row) const;

    const Screen& screen_;
    const Estimates estimates_;
    const Table<Tail, float> tail_;
    const Marks marks_;
    float *const bias_, *const converted_;
  };

  // After every part has filled all its tiles.
  bool was_accurate() const;

  // As fill() gives them.
  const float* label_logits() const { return rows_.label_logit; }
  const float* tolerances() const { return rows_.tolerance; }

 private:
  template <class F>
  struct PerRow {
    F label_logit;
    F log_bound;  // of the sum of the other classes' exponentials
    F top;        // no higher than the highest logit
    F tolerance;  // for the standard deviation of the loss's error
  };

  double doubt() const;
  void prepare_rows();
  void scout() const;
  bool set_tolerances() const;
  bool few_are_doubtful() const;
  Table<Part::Tail, float> tail_of(Index part) const;
  template <bool kCaps>
  Vec<float> exponent(Vec<float> logit) const;

  const Layer layer_;
  const Schedule& schedule_;
  const ClassParts parts_;
  const Index capacity_, pitch_;
  CentredRows centred_;
  const bool differentiates_;
  const Table<PerRow, float> rows_;
  float* const tails_;
  Matrix<float> hidden_ = {};
  LabelledSoftmax softmax_ = {};
};
#endif

}  // namespace fusedloss
