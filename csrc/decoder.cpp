// A whole dense decoder in one call: new tokens of several sequences in, their logits out.
#include "cached_attention.h"
#include "rows.h"
#include "threads.h"

namespace nt {
namespace {

Matrix columns(Matrix m, Index start, Index count) {
  with_type(m.format, m.data, [&](auto* data) { m.data = data + start; });
  m.cols = count;
  return m;
}

class Pass {
 public:
  Pass(int threads, const Decoder& decoder, const Runs& runs, const Matrix& x)
      : threads(threads), d(decoder), runs(runs), x(x) {}

  int run(const Matrix& hidden, const Matrix* logits) {
    for (Index i = 0; i < d.count; ++i) {
      const Layer& layer = d.layers[i];
      const Matrix normed = room(0, x.cols), qkv = room(1, query_cols + 2 * key_cols);
      Matrix mixed = room(2, query_cols);
      if (norm(layer.before_attention, x, normed) ||
          project(layer.into_attention, normed,
                  {columns(qkv, 0, query_cols), columns(qkv, query_cols, key_cols),
                   columns(qkv, query_cols + key_cols, key_cols)}) ||
          attend_with_cache(threads, d, i, runs, qkv, mixed)) {
        return 1;
      }
      if (i == d.count - 1) {  // of the other tokens, only the keys and values are needed
        keep_wanted_rows(x);
        keep_wanted_rows(mixed);
        if (x.rows == 0) return 0;
      }
      if (add_to_x(layer.from_attention, mixed, layer.after_attention) || gated_mlp(layer)) return 1;
    }
    return norm(d.last_norm, x, hidden) || (logits && project(d.head, hidden, {*logits}));
  }

 private:
  Matrix room(int which, Index cols) const {
    thread_local Scratch memory[4];
    return {x.format, memory[which].floats(x.rows * cols), x.rows, cols, cols};
  }

  int norm(const Norm& norm, const Matrix& from, const Matrix& to) const {
    return nt_rms_norm(threads, &from, norm.gain, norm.eps, &to);
  }

  int project(const Linear& linear, const Matrix& input, std::initializer_list<Matrix> outs) const {
    if (linear.codes.count) {
      CodeProjection each[3];
      for (Index i = 0; i < linear.codes.count; ++i) (each[i] = linear.codes.each[i]).out = outs.begin()[i];
      const CodeProjections group{each, linear.codes.count, linear.codes.downs, input};
      return nt_project_codes(threads, &group);
    }
    Projection each[3];
    Index ranks = 0;
    for (Index i = 0; i < linear.floats.count; ++i) {
      (each[i] = linear.floats.each[i]).out = outs.begin()[i];
      ranks += each[i].down.rows;
    }
    Projections group{each, linear.floats.count, linear.floats.scale, input, room(3, ranks)};
    if (x.format == Format::f16) group.narrow.format = Format::f32;
    return nt_project(threads, &group);
  }

  int add_to_x(const Linear& linear, const Matrix& input, const Norm& after) const {
    const Matrix out = room(0, x.cols);
    return project(linear, input, {out}) || (after.gain && norm(after, out, out)) || nt_add(threads, &out, &x);
  }

  int gated_mlp(const Layer& layer) const {
    const Matrix normed = room(0, x.cols), gate = room(1, d.inner), up = room(2, d.inner);
    return norm(layer.before_gate, x, normed) || project(layer.into_gate, normed, {gate, up}) ||
           nt_gate(threads, layer.activation, nullptr, &gate, &up, &gate) ||
           add_to_x(layer.from_gate, gate, layer.after_gate);
  }

  void keep_wanted_rows(Matrix& m) const {
    Index kept = 0, end = 0;
    for (const Run* run = runs.each; run < runs.each + runs.count; ++run) {
      end += run->length;
      if (!run->wants_output) continue;
      with_type(m.format, m.data, [&](auto* data) {
        std::memmove(data + kept++ * m.stride, data + (end - 1) * m.stride, m.cols * sizeof *data);
      });
    }
    m.rows = kept;
  }

  const int threads;
  const Decoder& d;
  const Runs& runs;
  Matrix x;
  const Index query_cols = d.heads * d.head_width, key_cols = d.key_heads * d.head_width;
};

}  // namespace
}  // namespace nt

using namespace nt;

int nt_decode(int threads, const Decoder* decoder, const Runs* runs, const Matrix* x, const Matrix* hidden,
              const Matrix* logits) {
  return with_threads_at_hand(threads, [&] { return Pass(threads, *decoder, *runs, *x).run(*hidden, logits); });
}
