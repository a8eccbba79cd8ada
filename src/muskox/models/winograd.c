/* A 3x3 convolution with padding 1, by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).
 *
 * A tile of 4x4 outputs takes 36 products for each pair of channels, where the direct way takes
 * 144. Images are channels-last. Tiles share nothing, so threads do not change a result.
 */
#include "vectors.h"

enum { OUT = 4, IN = 6, POINTS = IN * IN, TAPS = 9 };
/* The product of ROWS tiles and PANEL output channels stays in registers. */
enum { ROWS = REGISTERS * 3 / 8, PANEL = 2 * LANES };
/* Weights are transformed once for this many tiles, whose own transforms still fit the cache. */
enum { MOST_TILES = 72 };
/* A cache line between the 36 planes keeps them out of one another's cache sets. */
enum { GAP = 16 };

typedef struct {
    ptrdiff_t images, height, width, inputs, outputs, threads;
    /* For the input gradient: `weight` is [inputs][3][3][outputs], and is read back to front. */
    ptrdiff_t transposed;
} Shape;

/* What is done to each sum on its way out. Either may be null. ReLU comes with `shift`. */
typedef struct {
    const float *shift, *shortcut;
} Ending;

typedef struct {
    ptrdiff_t image, row, column;
} Corner;

INLINE ptrdiff_t parts(ptrdiff_t whole, ptrdiff_t part) { return (whole + part - 1) / part; }
INLINE ptrdiff_t tiles(Shape s) { return s.images * parts(s.height, OUT) * parts(s.width, OUT); }

INLINE ptrdiff_t block_size(Shape s) {
    ptrdiff_t blocks = parts(tiles(s), MOST_TILES * s.threads) * s.threads;
    return parts(parts(tiles(s), blocks), ROWS) * ROWS;
}

INLINE ptrdiff_t tile_plane(Shape s) { return block_size(s) * s.inputs + GAP; }
INLINE ptrdiff_t weight_plane(Shape s) { return s.inputs * PANEL + GAP; }
INLINE ptrdiff_t sum_plane(Shape s) { return block_size(s) * PANEL + GAP; }
INLINE ptrdiff_t own_size(Shape s) { return POINTS * (tile_plane(s) + weight_plane(s) + sum_plane(s)); }

INLINE Corner corner(Shape s, ptrdiff_t tile) {
    ptrdiff_t down = parts(s.height, OUT), across = parts(s.width, OUT);
    return (Corner){tile / across / down, tile / across % down * OUT, tile % across * OUT};
}

/* The three transforms along one axis, for the points 0, 1, -1, 2, -2 and infinity. */
INLINE void spread_pixels(const floats *d, floats *out, const int step) {
    floats even = d[4] - 4 * d[2], odd = d[3] - 4 * d[1], near = d[4] - d[2], far = d[3] - d[1];
    out[0] = 4 * (d[0] - d[2]) + near;
    out[step] = even + odd;
    out[2 * step] = even - odd;
    out[3 * step] = near + 2 * far;
    out[4 * step] = near - 2 * far;
    out[5 * step] = d[5] - d[3] - 4 * far;
}

INLINE void spread_taps(const floats *g, floats *out, const int step) {
    floats ends = (g[0] + g[2]) * (-1.f / 6), middle = g[1] * (-1.f / 6);
    floats wide = g[0] * (1.f / 24) + g[2] * (1.f / 6), half = g[1] * (1.f / 12);
    out[0] = g[0] * .25f;
    out[step] = ends + middle;
    out[2 * step] = ends - middle;
    out[3 * step] = wide + half;
    out[4 * step] = wide - half;
    out[5 * step] = g[2];
}

INLINE void gather_sums(const floats *m, floats *out, const int step) {
    floats a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], d = m[3] - m[4];
    out[0] = m[0] + a + c;
    out[step] = b + 2 * d;
    out[2 * step] = a + 4 * c;
    out[3 * step] = b + 8 * d + m[5];
}

/* One panel of the weights as [input][tap][PANEL], times the scale of the layer's own outputs. */
static void pack(Shape s, const float *weight, const float *scale, ptrdiff_t first, float *packed) {
    if (s.transposed) {
        FOR(i, s.inputs) FOR(tap, TAPS) FOR(o, PANEL)
            packed[(i * TAPS + TAPS - 1 - tap) * PANEL + o] =
                weight[(i * TAPS + tap) * s.outputs + first + o] * scale[i];
        return;
    }
    for (ptrdiff_t start = 0; start < s.inputs; start += GAP) FOR(o, PANEL) FOR(tap, TAPS) {
        const float *line = weight + ((first + o) * TAPS + tap) * s.inputs + start;
        float factor = scale[first + o];
        UNROLL FOR(i, GAP) packed[((start + i) * TAPS + tap) * PANEL + o] = line[i] * factor;
    }
}

static void transform_weights(Shape s, const floats *packed, float *planes) {
    ptrdiff_t plane = weight_plane(s);
    FOR(i, s.inputs) FOR(half, 2) {
        floats line[IN], across[IN][3];
        UNROLL FOR(row, 3) {
            UNROLL FOR(k, 3) line[k] = packed[(i * TAPS + row * 3 + k) * 2 + half];
            spread_taps(line, &across[0][row], 3);
        }
        float *to = planes + i * PANEL + half * LANES;
        UNROLL FOR(column, IN) {
            spread_taps(across[column], line, 1);
            UNROLL FOR(k, IN) *(floats *)(to + (column * IN + k) * plane) = line[k];
        }
    }
}

/* A tile past the last one is all zeros, and fills up the last ROWS. */
static void transform_tile(Shape s, const float *x, ptrdiff_t tile, float *planes, ptrdiff_t plane) {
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
        UNROLL FOR(column, IN) {
            spread_pixels(across[column], result, 1);
            UNROLL FOR(k, IN) *(floats *)(planes + (column * IN + k) * plane + i) = result[k];
        }
    }
}

__attribute__((noinline)) static void multiply(const float *rows, const floats *panel, floats *out,
                                               ptrdiff_t count, ptrdiff_t inputs) {
    for (ptrdiff_t done = 0; done < count; done += ROWS, rows += ROWS * inputs, out += 2 * ROWS) {
        floats sums[ROWS][2];
        UNROLL FOR(r, ROWS) sums[r][0] = sums[r][1] = (floats){0};
        for (ptrdiff_t start = 0; start < inputs; start += GAP) {
            UNROLL FOR(r, ROWS) __builtin_prefetch(rows + ROWS * inputs + start * ROWS + r * GAP);
            _Pragma("GCC unroll 4") for (ptrdiff_t i = start; i < start + GAP; i++) {
                floats left = panel[2 * i], right = panel[2 * i + 1];
                UNROLL FOR(r, ROWS) {
                    sums[r][0] += rows[r * inputs + i] * left;
                    sums[r][1] += rows[r * inputs + i] * right;
                }
            }
        }
        UNROLL FOR(r, ROWS) UNROLL FOR(half, 2) out[2 * r + half] = sums[r][half];
    }
}

static void finish_tile(Shape s, const float *planes, ptrdiff_t plane, ptrdiff_t tile,
                        ptrdiff_t first, Ending ending, float *out) {
    Corner at = corner(s, tile);
    FOR(half, 2) {
        ptrdiff_t channel = first + half * LANES;
        floats line[IN], result[OUT], down[OUT][IN];
        UNROLL FOR(column, IN) {
            UNROLL FOR(k, IN) line[k] = *(const floats *)(planes + (column * IN + k) * plane + half * LANES);
            gather_sums(line, &down[0][column], IN);
        }
        UNROLL FOR(dy, OUT) if (at.row + dy < s.height) {
            gather_sums(down[dy], result, 1);
            UNROLL FOR(dx, OUT) if (at.column + dx < s.width) {
                ptrdiff_t pixel = (at.image * s.height + at.row + dy) * s.width + at.column + dx;
                ptrdiff_t to = pixel * s.outputs + channel;
                floats value = result[dx];
                if (ending.shortcut) value += *(const floats *)(ending.shortcut + to);
                if (ending.shift) {
                    value += *(const floats *)(ending.shift + channel);
                    value = (floats)((ints)value & ~(value <= 0)); /* NaN stays, as in PyTorch */
                }
                *(floats *)(out + to) = value;
            }
        }
    }
}

/* Floats of scratch space that `winograd` needs. */
ptrdiff_t winograd_scratch_size(const Shape *s) {
    return s->inputs * s->outputs * TAPS + s->threads * own_size(*s);
}

/* Both channel counts are multiples of 32. `weight` is [outputs][3][3][inputs]. */
void winograd(const Shape *shape, const float *x, const float *weight, const float *scale,
              const float *shift, const float *shortcut, float *scratch, float *out) {
    const Shape s = *shape;
    ptrdiff_t block = block_size(s), total = tiles(s), packed_size = s.inputs * TAPS;
    ptrdiff_t tile_step = tile_plane(s), weight_step = weight_plane(s), sum_step = sum_plane(s);
    EACH_BLOCK FOR(panel, s.outputs / PANEL)
        pack(s, weight, scale, panel * PANEL, scratch + panel * PANEL * packed_size);
    EACH_BLOCK FOR(thread, s.threads) {
        float *pixels = scratch + s.outputs * packed_size + thread * own_size(s);
        float *weights = pixels + POINTS * tile_step, *sums = weights + POINTS * weight_step;
        for (ptrdiff_t start = thread * block; start < total; start += s.threads * block) {
            ptrdiff_t count = total - start < block ? total - start : block;
            FOR(t, parts(count, ROWS) * ROWS)
                transform_tile(s, x, start + t, pixels + t * s.inputs, tile_step);
            for (ptrdiff_t first = 0; first < s.outputs; first += PANEL) {
                transform_weights(s, (const floats *)(scratch + first * packed_size), weights);
                FOR(p, POINTS) multiply(pixels + p * tile_step, (const floats *)(weights + p * weight_step),
                                        (floats *)(sums + p * sum_step), count, s.inputs);
                FOR(t, count) finish_tile(s, sums + t * PANEL, sum_step, start + t, first,
                                          (Ending){shift, shortcut}, out);
            }
        }
    }
}
