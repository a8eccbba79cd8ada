/* The tiles of Winograd's F(4x4, 3x3), which a convolution and its gradients share. */
#pragma once

#include "vectors.h"

enum { OUT = 4, IN = 6, POINTS = IN * IN, TAPS = 9, PANEL = 2 * LANES };
/* A cache line between the 36 planes keeps them out of one another's cache sets. */
enum { GAP = 16 };

typedef struct {
    ptrdiff_t images, height, width, inputs, outputs, threads;
    /* For the input gradient: `weight` is [inputs][3][3][outputs], and is read back to front. */
    ptrdiff_t transposed;
} Shape;

typedef struct {
    ptrdiff_t image, row, column;
} Corner;

INLINE ptrdiff_t parts(ptrdiff_t whole, ptrdiff_t part) { return (whole + part - 1) / part; }
INLINE ptrdiff_t tiles(Shape s) { return s.images * parts(s.height, OUT) * parts(s.width, OUT); }

INLINE Corner corner(Shape s, ptrdiff_t tile) {
    ptrdiff_t down = parts(s.height, OUT), across = parts(s.width, OUT);
    return (Corner){tile / across / down, tile / across % down * OUT, tile % across * OUT};
}

/* Each transform is along one axis, for the points 0, 1, -1, 2, -2 and infinity. */
INLINE void spread_pixels(const floats *d, floats *out, const int step) {
    floats even = d[4] - 4 * d[2], odd = d[3] - 4 * d[1], near = d[4] - d[2], far = d[3] - d[1];
    out[0] = 4 * (d[0] - d[2]) + near;
    out[step] = even + odd;
    out[2 * step] = even - odd;
    out[3 * step] = near + 2 * far;
    out[4 * step] = near - 2 * far;
    out[5 * step] = d[5] - d[3] - 4 * far;
}

/* A tile past the last one is all zeros. Each PANEL of channels lies `panel` after the last. */
INLINE void transform_tile(Shape s, const float *x, ptrdiff_t tile, float *planes, ptrdiff_t plane,
                           ptrdiff_t panel) {
    Corner at = corner(s, tile);
    const float *pixels[IN][IN];
    FOR(dy, IN) FOR(dx, IN) {
        ptrdiff_t row = at.row + dy - 1, column = at.column + dx - 1;
        int inside = at.image < s.images && row >= 0 && row < s.height && column >= 0 && column < s.width;
        pixels[dy][dx] = inside ? x + ((at.image * s.height + row) * s.width + column) * s.inputs : NULL;
    }
    for (ptrdiff_t i = 0; i < s.inputs; i += LANES) {
        floats line[IN], result[IN], across[IN][IN];
        UNROLL FOR(row, IN) {
            UNROLL FOR(k, IN) line[k] = pixels[row][k] ? *(const floats *)(pixels[row][k] + i) : (floats){0};
            spread_pixels(line, &across[0][row], IN);
        }
        float *to = planes + i / PANEL * panel + i % PANEL;
        UNROLL FOR(column, IN) {
            spread_pixels(across[column], result, 1);
            UNROLL FOR(k, IN) *(floats *)(to + (column * IN + k) * plane) = result[k];
        }
    }
}
