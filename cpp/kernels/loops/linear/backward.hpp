// Takes the gradient of a block's logits back through the layer.
#pragma once

#include "kernels/loops/linear/layer_grad.hpp"
#include "kernels/loops/linear/sizes.hpp"

namespace fusedloss {

// What lets the products be in integers, for each row of the block.
struct Leeway {
  const float* tolerances = nullptr;  // float's own error in the row's loss; null for no leeway
  const float* squares = nullptr;     // the sum of the squares of the row's gradient
};

// Each task owns a part of the classes, and with it those rows of the weight's gradient and a
// hidden gradient of its own.
template <class T>
class Backward {
 public:
  Backward(const Job& job, const Schedule& schedule, const LinearSizes<T>& sizes, LayerGrad<T> grad,
           Scratch& scratch);

  // `by_logits` has all the classes. Gives the gradient of `hidden`, if that is wanted.
  Matrix<T> run(const LogitTile<T>& by_logits, Matrix<T> hidden, Leeway leeway);

 private:
  Matrix<T> hidden_grad(Index part, Index rows) const;
  void add_up_parts(Index rows) const;

  const Layer layer_;
  const Schedule& schedule_;
  const ClassParts parts_;
  const LayerGrad<T> grad_;
  const bool by_hidden_;
  const Index pitch_;
  T* const hidden_grads_;
  bool is_first_ = true;  // no block has been added to the layer's gradient
};

}  // namespace fusedloss
