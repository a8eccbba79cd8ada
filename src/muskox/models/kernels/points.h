/* Winograd's F(4, 5) along a row: 4 outputs of a 5-tap filter from 8 products, not 20.
 *
 * The points are 0, 1, -1, 2, -2, 1/2, -1/2 and infinity. Values at the points lie `step` apart.
 * Pixels enter as differences, so a flat tile gives four outputs that are exactly equal, and
 * pooling picks among them as PyTorch does. In a tile that is only partly flat, rounding picks
 * among the equal outputs. Any pick gives a valid subgradient.
 */
#pragma once

#include "vectors.h"

enum { TILE = 4, POINTS = 8 };

#define PAIR(out, first, even, odd) \
    (out[first * step] = (even) + (odd), out[(first + 1) * step] = (even) - (odd))

INLINE void taps_to_points(const float *g, float *out, ptrdiff_t step) {
    out[0] = g[0];
    PAIR(out, 1, (g[0] + g[2] + g[4]) * (-2.f / 9), (g[1] + g[3]) * (-2.f / 9));
    PAIR(out, 3, (g[0] + 4 * g[2] + 16 * g[4]) * (1.f / 90), (g[1] + 4 * g[3]) * (1.f / 45));
    PAIR(out, 5, (16 * g[0] + 4 * g[2] + g[4]) * (2.f / 45), (4 * g[1] + g[3]) * (4.f / 45));
    out[7 * step] = g[4];
}

INLINE void pixels_to_points(const floats *d, floats *out, ptrdiff_t step) {
    floats d24 = d[2] - d[4], d64 = d[6] - d[4], d13 = d[1] - d[3], d53 = d[5] - d[3];
    out[0] = d[0] - d[6] - 5.25f * d24;
    PAIR(out, 1, d24 + d64 - 2.25f * d[4], d13 + d53 - 2.25f * d[3]);
    PAIR(out, 3, d64 + .25f * d24, .5f * d13 + 2 * d53);
    PAIR(out, 5, d64 + 4 * d24, 2 * d13 + .5f * d53);
    out[7 * step] = d[7] - d[1] - 5.25f * d53;
}

INLINE void points_to_outputs(const floats *m, ptrdiff_t step, float bias, floats *y) {
    floats even1 = m[step] + m[2 * step] + bias, odd1 = m[step] - m[2 * step] + bias;
    floats even2 = m[3 * step] + m[4 * step], odd2 = m[3 * step] - m[4 * step];
    floats even3 = m[5 * step] + m[6 * step], odd3 = m[5 * step] - m[6 * step];
    y[0] = even1 + even2 + even3 + m[0];
    y[1] = odd1 + 2 * odd2 + .5f * odd3;
    y[2] = even1 + 4 * even2 + .25f * even3;
    y[3] = odd1 + 8 * odd2 + .125f * odd3 + m[7 * step];
}

/* The transposes of the last two, for the gradient. */
INLINE void outputs_to_points(const floats *y, floats *out, ptrdiff_t step) {
    out[0] = y[0];
    PAIR(out, 1, y[0] + y[2], y[1] + y[3]);
    PAIR(out, 3, y[0] + 4 * y[2], 2 * (y[1] + 4 * y[3]));
    PAIR(out, 5, y[0] + .25f * y[2], .5f * (y[1] + .25f * y[3]));
    out[7 * step] = y[3];
}

INLINE void points_to_pixels(const floats *m, ptrdiff_t step, floats *d) {
    floats even1 = m[step] + m[2 * step], odd1 = m[step] - m[2 * step];
    floats even2 = m[3 * step] + m[4 * step], odd2 = m[3 * step] - m[4 * step];
    floats even3 = m[5 * step] + m[6 * step], odd3 = m[5 * step] - m[6 * step];
    d[0] = m[0];
    d[1] = odd1 + .5f * odd2 + 2 * odd3 - m[7 * step];
    d[2] = even1 + .25f * even2 + 4 * even3 - 5.25f * m[0];
    d[3] = 5.25f * m[7 * step] - 4.25f * odd1 - 2.5f * (odd2 + odd3);
    d[4] = 5.25f * m[0] - 4.25f * even1 - 1.25f * even2 - 5 * even3;
    d[5] = odd1 + 2 * odd2 + .5f * odd3 - 5.25f * m[7 * step];
    d[6] = even1 + even2 + even3 - m[0];
    d[7] = m[7 * step];
}
