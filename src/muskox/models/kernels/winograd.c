/* A 3x3 convolution with padding 1, by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).
 *
 * A tile of 4x4 outputs takes 36 products for each pair of channels, where the direct way takes
 * 144. Images are channels-last. Tiles share nothing, so threads do not change a result.
 */
#include "tiles.h"

/* The product of ROWS tiles and PANEL output channels stays in registers. */
enum { ROWS = REGISTERS * 3 / 8 };
/* Weights are transformed once for this many tiles, whose own transforms still fit the cache. */
enum { MOST_TILES = 72 };
/* With no more pairs of channels than this, the weights' transforms fit the cache instead. */
enum { FEW_PAIRS = 128 * 128 };

/* What is done to each sum on its way out. Either may be null. ReLU comes with `shift`. */
typedef struct {
    const float *shift, *shortcut;
} Ending;

INLINE int is_narrow(Shape s) { return s.inputs * s.outputs <= FEW_PAIRS; }

INLINE ptrdiff_t block_size(Shape s) {
    ptrdiff_t blocks = parts(tiles(s), (MOST_TILES >> is_narrow(s)) * s.threads) * s.threads;
    return parts(parts(tiles(s), blocks), ROWS) * ROWS;
}

INLINE ptrdiff_t tile_plane(Shape s) { return block_size(s) * s.inputs + GAP; }
INLINE ptrdiff_t weight_plane(Shape s) { return s.inputs * PANEL + GAP; }
INLINE ptrdiff_t sum_plane(Shape s) { return block_size(s) * PANEL + GAP; }

INLINE ptrdiff_t own_size(Shape s) {
    ptrdiff_t panels = is_narrow(s) ? s.outputs / PANEL : 1;
    return POINTS * (tile_plane(s) + sum_plane(s) + panels * weight_plane(s));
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

/* Interleaving the two halves of the rows, once for each bit of a lane's number, transposes them. */
INLINE void transpose(floats *square) {
    UNROLL for (int bit = 1; bit < LANES; bit *= 2) {
        floats next[LANES];
        UNROLL FOR(row, LANES / 2) UNROLL FOR(half, 2)
            next[2 * row + half] = interleaved(square[row], square[row + LANES / 2], half);
        UNROLL FOR(row, LANES) square[row] = next[row];
    }
}

/* One panel of the weights as [input][tap][PANEL], times the scale of the layer's own outputs. */
static void pack(Shape s, const float *weight, const float *scale, ptrdiff_t first, float *packed) {
    if (s.transposed) {
        FOR(i, s.inputs) FOR(tap, TAPS) FOR(o, PANEL)
            packed[(i * TAPS + TAPS - 1 - tap) * PANEL + o] =
                weight[(i * TAPS + tap) * s.outputs + first + o] * scale[i];
        return;
    }
    FOR(half, 2) FOR(tap, TAPS) for (ptrdiff_t start = 0; start < s.inputs; start += LANES) {
        floats square[LANES];
        UNROLL FOR(o, LANES) {
            ptrdiff_t output = first + half * LANES + o;
            square[o] = *(const floats *)(weight + (output * TAPS + tap) * s.inputs + start) * scale[output];
        }
        transpose(square);
        UNROLL FOR(i, LANES) ((floats *)packed)[((start + i) * TAPS + tap) * 2 + half] = square[i];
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
        float *sums = pixels + POINTS * tile_step, *panels = sums + POINTS * sum_step;
        for (ptrdiff_t start = thread * block; start < total; start += s.threads * block) {
            ptrdiff_t count = total - start < block ? total - start : block;
            FOR(t, parts(count, ROWS) * ROWS)
                transform_tile(s, x, start + t, pixels + t * s.inputs, tile_step, PANEL);
            for (ptrdiff_t first = 0; first < s.outputs; first += PANEL) {
                float *weights = panels + (is_narrow(s) ? first / PANEL * POINTS * weight_step : 0);
                if (!is_narrow(s) || start == thread * block)
                    transform_weights(s, (const floats *)(scratch + first * packed_size), weights);
                FOR(p, POINTS) multiply(pixels + p * tile_step, (const floats *)(weights + p * weight_step),
                                        (floats *)(sums + p * sum_step), count, s.inputs);
                FOR(t, count) finish_tile(s, sums + t * PANEL, sum_step, start + t, first,
                                          (Ending){shift, shortcut}, out);
            }
        }
    }
}
