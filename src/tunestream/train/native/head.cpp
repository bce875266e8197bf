// Sums over the vocabulary, for each token. The chances are stored only where `kept` has room for them:
//   chances = exp(hidden @ weight.T + low @ up.T - shift),  total = chances.sum(1),  weighted = chances @ weight.
// Tokens lie along the vectors, so no sum crosses lanes and the large operand is never packed.
#include <tile.h>

namespace {

constexpr long WORDS = 48;  // At a time: their weights and chances stay in the first cache for both products.

struct Head {
  Matrix hidden, shift, weight, total, weighted, low, up, kept;
};

void sum_over(const Head& h) {
  const long width = h.hidden.columns, panels = parts_of(h.hidden.rows, PANEL);
  const long size = (width + 1 + h.low.columns) * PANEL, stride = h.kept.data ? h.kept.row_stride : PANEL;
  // Each panel of tokens has its hidden states, shifts and `low`, and then its weighted sums and totals.
  float* memory = scratch(2 * panels * size + WORDS * PANEL);
  std::memset(memory, 0, sizeof(float) * 2 * panels * size);
  for (long panel = 0; panel < panels; panel++) {
    float* inputs = memory + 2 * panel * size;
    copy(h.hidden.part(panel * PANEL, PANEL, 0, width).transposed(), inputs, PANEL);
    copy(h.shift.part(0, 1, panel * PANEL, PANEL), inputs + width * PANEL, PANEL);
    copy(h.low.part(panel * PANEL, PANEL, 0, h.low.columns).transposed(), inputs + (width + 1) * PANEL, PANEL);
    for (long i = 0; i < size; i++) inputs[i] *= LOG2_E;
  }
  for (long word = 0; word < h.weight.rows; word += WORDS) {
    const Matrix weight = h.weight.part(word, WORDS, 0, width);
    for (long panel = 0; panel < panels; panel++) {
      float *inputs = memory + 2 * panel * size, *sums = inputs + size;
      float* chances = h.kept.data ? h.kept.at(word, panel * PANEL) : memory + 2 * panels * size;
      store<false>({weight, inputs}, chances, stride);
      if (h.up.data) store<true>({h.up.part(word, WORDS, 0, h.up.columns), inputs + (width + 1) * PANEL}, chances, stride);
      for (long column : {0L, LANES + 0L}) {
        Vector shift = vector_at(inputs + width * PANEL + column), total = {};
#pragma GCC unroll 4
        for (long row = 0; row < weight.rows; row++) {
          Vector& chance = vector_at(chances + row * stride + column);
          total += chance = power_of_two(chance - shift);
        }
        vector_at(sums + width * PANEL + column) += total;
      }
      if (h.weighted.columns) store<true>({weight.transposed(), chances, stride}, sums);
    }
  }
  for (long panel = 0; panel < panels; panel++) {
    const long first = panel * PANEL, tokens = std::min(PANEL, h.hidden.rows - first);
    float* sums = memory + (2 * panel + 1) * size;
    copy({sums + width * PANEL, 1, tokens, PANEL, 1}, h.total.at(0, first), 0);
    copy({sums, tokens, h.weighted.columns, 1, PANEL}, h.weighted.at(first, 0), h.weighted.row_stride);
  }
}

}  // namespace

// The vocabulary is cut into as many slices as `total` has rows. `weighted` has each slice's rows in turn,
// and no columns if it isn't wanted.
extern "C" int vocabulary_sums(const Head* whole, long threads) {
  const Head& h = *whole;
  const long tokens = h.hidden.rows, width = h.hidden.columns, slices = h.total.rows;
  const long blocks = parts_of(tokens, std::max(2 * PANEL, 32768 / width));  // To fit the second cache.
  const long height = PANEL * parts_of(tokens, PANEL * blocks);
  return share_out(parts_of(tokens, height) * slices, threads, [&](long share) {
    const long first = share / slices * height, slice = share % slices;
    const long word = h.weight.rows * slice / slices, stop = h.weight.rows * (slice + 1) / slices;
    sum_over({h.hidden.part(first, height, 0, width), h.shift.part(0, 1, first, height),
              h.weight.part(word, stop - word, 0, width), h.total.part(slice, 1, first, height),
              h.weighted.part(slice * tokens + first, height, 0, width),
              h.low.part(first, height, 0, h.low.columns), h.up.part(word, stop - word, 0, h.up.columns),
              h.kept.part(word, stop - word, first, height)});
  });
}
