// Cuts a matrix product into tiles whose sums fit in registers. Vectors run across outputs, so
// neither their width nor the shape of a tile can change a result.
#pragma once

#include "kernels/vector.hpp"

namespace partywall {
namespace {

constexpr int kAccumulators = PARTYWALL_ACCUMULATORS;
constexpr int kTileRows = smaller(6, kAccumulators / kVectorsPerPanel);

// Fewer rows leave registers for more panels, whose chains hide the latency of a multiply-add.
constexpr int tile_panels(int rows) {
  const int fitting = kAccumulators / (rows * kVectorsPerPanel);
  return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
}

PARTYWALL_INLINE Rows from_row(Rows rows, int row) {
  return {rows.data + size_t(row) * rows.stride, rows.stride};
}

template <class Vector, int RowCount, int PanelCount>
struct Tile {
  static constexpr int kPanels = PanelCount;
  static constexpr int kVectors = PanelCount * kVectorsPerPanel;
  Vector sums[RowCount][kVectors];

  // sum = add(input(row), factor(panel, lane), sum), for every sum.
  template <class Input, class Factor, class Add>
  PARTYWALL_INLINE void update(Input input, Factor factor, Add add) {
    // The inner loop is the shorter side, which is the one that stays in registers.
    constexpr bool kRowsInner = RowCount < kVectors;
    PARTYWALL_UNROLL
    for (int outer = 0; outer < (kRowsInner ? kVectors : RowCount); outer++) {
      PARTYWALL_UNROLL
      for (int inner = 0; inner < (kRowsInner ? RowCount : kVectors); inner++) {
        const int r = kRowsInner ? inner : outer;
        const int v = kRowsInner ? outer : inner;
        sums[r][v] =
            add(input(r), factor(v / kVectorsPerPanel, v % kVectorsPerPanel * kWidth), sums[r][v]);
      }
    }
  }

  // sum = input(row), for every sum.
  template <class Input>
  PARTYWALL_INLINE void fill(Input input) {
    update(input, [](int, int) { return 0; }, [](Vector value, int, Vector) { return value; });
  }

  // sum = join(sum, the other's, row, panel, lane), for every sum.
  template <class Join>
  PARTYWALL_INLINE void merge(const Tile& other, Join join) {
    PARTYWALL_UNROLL
    for (int v = 0; v < kVectors; v++) {
      PARTYWALL_UNROLL
      for (int r = 0; r < RowCount; r++) {
        sums[r][v] = join(sums[r][v], other.sums[r][v], r, v / kVectorsPerPanel,
                          v % kVectorsPerPanel * kWidth);
      }
    }
  }

  // Calls visit(sum, its place in `out`, row, panel, lane), for every sum.
  template <class Visit>
  PARTYWALL_INLINE void each(Rows out, Visit visit) {
    PARTYWALL_UNROLL
    for (int r = 0; r < RowCount; r++) {
      PARTYWALL_UNROLL
      for (int v = 0; v < kVectors; v++) {
        visit(sums[r][v], out.data + r * out.stride + v * kWidth, r, v / kVectorsPerPanel,
              v % kVectorsPerPanel * kWidth);
      }
    }
  }
};

template <int RowCount, int PanelCount, class Product>
void tiles_across(Rows in, const Product& product, int panel, int panels, Rows out) {
  for (; panel + PanelCount <= panels; panel += PanelCount) {
    product.template run<RowCount, PanelCount>(in, panel, {out.data + panel * kLanes, out.stride});
  }
  if constexpr (PanelCount > 1)
    tiles_across<RowCount, PanelCount / 2>(in, product, panel, panels, out);
}

template <int RowCount, class Product>
void tile_row(Rows in, int rows, const Product& product, int panels, Rows out) {
  if constexpr (RowCount > 1) {
    if (rows < RowCount) return tile_row<RowCount - 1>(in, rows, product, panels, out);
  }
  tiles_across<RowCount, tile_panels(RowCount)>(in, product, 0, panels, out);
}

constexpr int row_tiles(int rows) { return (rows + kTileRows - 1) / kTileRows; }

// Calls work(first row, height). The heights are as equal as can be.
template <class Work>
PARTYWALL_INLINE void for_each_row_tile(int rows, Work work) {
  for (int row = 0, tiles = row_tiles(rows); tiles > 0; tiles--) {
    const int height = (rows - row + tiles - 1) / tiles;
    work(row, height);
    row += height;
  }
}

// A product's run<RowCount, PanelCount>(in, first panel, out) computes one tile.
template <class Product>
void multiply(Rows in, int rows, const Product& product, int panels, Rows out) {
  for_each_row_tile(rows, [&](int row, int height) {
    tile_row<kTileRows>(from_row(in, row), height, product, panels, from_row(out, row));
  });
}

}  // namespace
}  // namespace partywall
