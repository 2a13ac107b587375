// OFT's blocks: I + 2Q + ... + 2Q^(degree - 1) + Q^degree by Horner's rule, Q being skew-symmetric.
#include "panels.h"
#include "threads.h"

namespace nt {
namespace {

// Square matrices whose rows are padded to whole vectors, side by side in one thread's memory.
struct Workspace {
  Index size, stride;
  float* data;
  Panels panels;

  Workspace(Index size, Index count) : size(size), stride(round_up(size, kLanes)) {
    thread_local Scratch memory[2];
    data = memory[0].floats(count * size * stride);
    panels = {memory[1].floats(Panels::size_for(size, size)), Panels::stride_for(size)};
  }

  Sums operator[](Index i) const { return {data + i * size * stride, stride}; }

  void product(Left left, Sums right, bool transposed, Sums out, bool add) const {
    const auto unpack = transposed ? unpack_transposed_panels<FloatMath> : unpack_panels<FloatMath>;
    unpack({Format::f32, right.data, size, size, stride}, {0, size}, {0, size}, panels);
    multiply<FloatMath>(left, panels, size, size, size, out, add);
  }

  void add_identity(Sums m, float times) const {
    for (Index i = 0; i < size; ++i) m.row(i)[i] += times;
  }

  // Q goes in place 0, and stage k of the rule in place k, for k from 1 to `last`.
  void stages(const float* triangle, int last, int degree) const {
    const Sums q = (*this)[0];
    for (Index i = 0; i < size; ++i) {
      q.row(i)[i] = 0;
      for (Index j = i + 1; j < size; ++j) q.row(j)[i] = -(q.row(i)[j] = *triangle++);
    }
    for (Index i = 0; i < size; ++i) convert(q.row(i), size, (*this)[1].row(i));
    for (int k = 1; k <= last; ++k) {
      if (k > 1) product(q.as_left(), (*this)[k - 1], false, (*this)[k], false);
      add_identity((*this)[k], k == degree ? 1 : 2);
    }
  }
};

}  // namespace
}  // namespace nt

using namespace nt;

int nt_skew_series(int threads, const Matrix* triangles, int32_t degree, const Blocks* out) {
  return parallel_for(threads, out->count, [&](Index block) {
    const Workspace w(out->size, degree + 1);
    w.stages(static_cast<const float*>(triangles->data) + block * triangles->stride, degree, degree);
    for (Index i = 0; i < w.size; ++i) {
      convert(w[degree].row(i), w.size, out->values + (block * w.size + i) * w.size);
    }
  });
}

int nt_skew_series_backward(int threads, const Matrix* triangles, int32_t degree,
                            const Blocks* grad, float* grad_triangles) {
  return parallel_for(threads, grad->count, [&](Index block) {
    const Workspace w(grad->size, degree + 3);
    w.stages(static_cast<const float*>(triangles->data) + block * triangles->stride, degree - 1, degree);
    Sums grad_stage = w[degree], spare = w[degree + 1];
    const Sums grad_q = w[degree + 2];
    for (Index i = 0; i < w.size; ++i) {
      convert(grad->values + (block * w.size + i) * w.size, w.size, grad_stage.row(i));
    }
    for (int k = degree - 1; k > 0; --k) {
      w.product(grad_stage.as_left(), w[k], true, grad_q, k < degree - 1);
      w.product(w[0].as_left().transposed(), grad_stage, false, spare, false);
      std::swap(grad_stage, spare);
    }
    const auto total = [&](Index i, Index j) { return grad_q.row(i)[j] + grad_stage.row(i)[j]; };
    float* out = grad_triangles + block * triangles->cols;
    for (Index i = 0; i < w.size; ++i) {
      for (Index j = i + 1; j < w.size; ++j) *out++ = total(i, j) - total(j, i);
    }
  });
}
