/* The weights' gradient for `winograd.c`, with the same 36 products for each tile.
 *
 * One thread sums each weight, over the tiles in order, so threads do not change a result.
 */
#include "tiles.h"

enum { BLOCK = 64 }; /* tiles, of which a panel's transforms fit the cache */
enum { PIXEL_PLANE = BLOCK * PANEL + GAP, GRADIENT_PLANE = BLOCK * LANES + GAP };
enum { ROWS = LANES / 2 };

/* The transposes of `gather_sums` and `spread_taps`. */
INLINE void spread_gradients(const floats *y, floats *out, const int step) {
    floats even = y[0] + y[2], odd = y[1] + y[3], wide = y[0] + 4 * y[2], far = 2 * y[1] + 8 * y[3];
    out[0] = y[0];
    out[step] = even + odd;
    out[2 * step] = even - odd;
    out[3 * step] = wide + far;
    out[4 * step] = wide - far;
    out[5 * step] = y[3];
}

INLINE void gather_taps(const floats *u, floats *out, const int step) {
    floats near = (u[1] + u[2]) * (1.f / 6), far = u[3] + u[4];
    out[0] = u[0] * .25f - near + far * (1.f / 24);
    out[step] = (u[2] - u[1]) * (1.f / 6) + (u[3] - u[4]) * (1.f / 12);
    out[2 * step] = far * (1.f / 6) - near + u[5];
}

static void transform_gradient(Shape s, const float *gradient, ptrdiff_t tile, float *planes) {
    Corner at = corner(s, tile);
    const float *first = gradient + ((at.image * s.height + at.row) * s.width + at.column) * s.outputs;
    for (ptrdiff_t o = 0; o < s.outputs; o += LANES, planes += POINTS * GRADIENT_PLANE) {
        floats line[OUT], result[IN], across[IN][OUT];
        UNROLL FOR(dy, OUT) {
            UNROLL FOR(dx, OUT) {
                int inside = at.row + dy < s.height && at.column + dx < s.width;
                line[dx] = inside ? *(const floats *)(first + (dy * s.width + dx) * s.outputs + o) : (floats){0};
            }
            spread_gradients(line, &across[0][dy], OUT);
        }
        UNROLL FOR(column, IN) {
            spread_gradients(across[column], result, 1);
            UNROLL FOR(k, IN) *(floats *)(planes + (column * IN + k) * GRADIENT_PLANE) = result[k];
        }
    }
}

/* Adds a block's part to the weights of LANES outputs and one panel of inputs. */
static void add_block(Shape s, const float *pixels, const float *gradients, ptrdiff_t count, float *out) {
    floats points[LANES][2][IN][IN];
    FOR(p, POINTS) for (ptrdiff_t first = 0; first < LANES; first += ROWS) {
        const floats *panel = (const floats *)(pixels + p * PIXEL_PLANE);
        const float *rows = gradients + p * GRADIENT_PLANE + first;
        floats sums[ROWS][2];
        UNROLL FOR(r, ROWS) sums[r][0] = sums[r][1] = (floats){0};
        FOR(t, count) {
            __builtin_prefetch(rows + GRADIENT_PLANE + t * LANES);
            UNROLL FOR(r, ROWS) UNROLL FOR(half, 2) sums[r][half] += rows[t * LANES + r] * panel[2 * t + half];
        }
        UNROLL FOR(r, ROWS) UNROLL FOR(half, 2) points[first + r][half][p / IN][p % IN] = sums[r][half];
    }
    FOR(o, LANES) FOR(half, 2) {
        floats down[3][IN], taps[3];
        UNROLL FOR(column, IN) gather_taps(points[o][half][column], &down[0][column], IN);
        UNROLL FOR(row, 3) {
            gather_taps(down[row], taps, 1);
            UNROLL FOR(k, 3) *(floats *)(out + (o * TAPS + row * 3 + k) * s.inputs + half * LANES) += taps[k];
        }
    }
}

INLINE ptrdiff_t pixels_size(Shape s) { return s.inputs / PANEL * POINTS * PIXEL_PLANE; }

ptrdiff_t winograd_weights_scratch_size(const Shape *s) {
    return pixels_size(*s) + s->outputs / LANES * POINTS * GRADIENT_PLANE;
}

/* Adds the gradient to `out`, which is [outputs][3][3][inputs]. */
void winograd_weights(const Shape *shape, const float *x, const float *gradient, float *scratch,
                      float *out) {
    const Shape s = *shape;
    float *pixels = scratch, *gradients = scratch + pixels_size(s);
    ptrdiff_t total = tiles(s), groups = s.outputs / LANES;
    for (ptrdiff_t start = 0; start < total; start += BLOCK) {
        ptrdiff_t count = total - start < BLOCK ? total - start : BLOCK;
        EACH_BLOCK FOR(t, count) {
            transform_tile(s, x, start + t, pixels + t * PANEL, PIXEL_PLANE, POINTS * PIXEL_PLANE);
            transform_gradient(s, gradient, start + t, gradients + t * LANES);
        }
        EACH_BLOCK FOR(job, s.inputs / PANEL * groups) {
            ptrdiff_t panel = job / groups, group = job % groups;
            add_block(s, pixels + panel * POINTS * PIXEL_PLANE, gradients + group * POINTS * GRADIENT_PLANE,
                      count, out + group * LANES * TAPS * s.inputs + panel * PANEL);
        }
    }
}
