// Products with a block-diagonal matrix, whose blocks may each read two half-blocks that lie apart.
// A task is a few blocks and all the rows. All arithmetic is float32.
#include "panels.h"
#include "threads.h"

namespace nt {
namespace {

constexpr Index kRows = 4 * kTileRows, kColsPerTask = 512;

// Calls work(column in the matrix, column in the block, count) for each run of one block.
template <class Work>
void for_each_run(const Blocks& b, Index block, Work work) {
  if (!b.halves) return work(block * b.size, 0, b.size);
  const Index half = b.size / 2;
  for (Index i = 0; i < 2; ++i) work(b.halves[2 * block + i] * half, i * half, half);
}

Sums gather(const Blocks& b, Index block, const Matrix& m, Span rows, Scratch& memory) {
  const Sums floats{memory.floats(rows.count * b.size), b.size};
  for_each_run(b, block, [&](Index col, Index at, Index count) {
    for (Index r = 0; r < rows.count; ++r) {
      prefetch_row(m, rows.start + kRows + r, col, count);
      copy_row(m, rows.start + r, col, count, floats.row(r) + at);
    }
  });
  return floats;
}

// out = x @ blocks, or with `backward` x @ blocks.T, and then grad_blocks = source.T @ x.
void run(const Blocks& b, Span blocks, const Matrix& x, const Matrix* out, bool backward,
         const Matrix* source, float* grad_blocks) {
  thread_local Scratch memory[6];
  const Index size = b.size, padded = round_up(size, kLanes), each = Panels::size_for(size, size);
  float* const unpacked = memory[0].floats(blocks.count * each);
  const auto panels_of = [&](Index i) { return Panels{unpacked + i * each, Panels::stride_for(size)}; };
  const Sums sums{memory[1].floats(kRows * padded), padded};
  const Sums grads{memory[2].floats(blocks.count * size * padded), padded};
  const Panels x_rows{memory[3].floats(Panels::size_for(kRows, size)), Panels::stride_for(kRows)};
  for (Index i = 0; i < blocks.count; ++i) {
    const Matrix block{Format::f32, b.values + (blocks.start + i) * size * size, size, size, size};
    const auto unpack = backward ? unpack_transposed_panels<FloatMath> : unpack_panels<FloatMath>;
    unpack(block, {0, size}, {0, size}, panels_of(i));
  }

  for (Index start = 0; start < x.rows; start += kRows) {
    const Span rows{start, std::min(kRows, x.rows - start)};
    for (Index i = 0; i < blocks.count; ++i) {
      const Index block = blocks.start + i;
      const Sums values = gather(b, block, x, rows, memory[4]);
      if (out) {
        multiply<FloatMath>(values.as_left(), panels_of(i), rows.count, size, size, sums, false);
        for_each_run(b, block, [&](Index col, Index at, Index count) {
          for (Index r = 0; r < rows.count; ++r) {
            prefetch_row(*out, start + kRows + r, col, count);
            write_row(*out, start + r, col, count, sums.row(r) + at);
          }
        });
      }
      if (grad_blocks) {
        const Matrix gathered{Format::f32, values.data, rows.count, size, size};
        unpack_panels<FloatMath>(gathered, {0, rows.count}, {0, size}, x_rows);
        const Left columns = gather(b, block, *source, rows, memory[5]).as_left().transposed();
        multiply<FloatMath>(columns, x_rows, size, rows.count, size, grads.from(i * size), start > 0);
      }
    }
  }
  for (Index row = 0; grad_blocks && row < blocks.count * size; ++row) {
    convert(grads.row(row), size, grad_blocks + (blocks.start * size + row) * size);
  }
}

template <class... Arguments>
int run_all(int threads, const Blocks& b, Arguments... arguments) {
  const Index grain = std::min(kColsPerTask / b.size, ceil_div(b.count, threads));
  return parallel_ranges(threads, b.count, grain, [&](Index first, Index last) {
    run(b, {first, last - first}, arguments...);
  });
}

}  // namespace
}  // namespace nt

using namespace nt;

int nt_block_product(int threads, const Blocks* blocks, const Matrix* x, const Matrix* out) {
  return run_all(threads, *blocks, *x, out, false, nullptr, nullptr);
}

int nt_block_product_backward(int threads, const Blocks* blocks, const Matrix* grad,
                              const Matrix* x, const Matrix* grad_x, float* grad_blocks) {
  return run_all(threads, *blocks, *grad, grad_x, true, x, grad_blocks);
}
