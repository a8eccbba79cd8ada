/* A 5x5 convolution, 2x2 max-pool and ReLU in one pass, with its gradients.
 *
 * Library convolutions fill a vector with channels, and the CNN has only 1 to 20 of those.
 * Here a vector holds the same pixel of LANES images, so every lane does useful work.
 * Tensors are [block][channel][row][column][lane]; weights are as PyTorch keeps them.
 * The forward pass and the input gradient take each row in tiles of 4, through `points.h`.
 * Blocks share nothing, so the number of threads does not change a result.
 */
#include <string.h>

#include "points.h"
#include "vectors.h"

enum { SIDE = 5, TAPS = SIDE * SIDE, NO_WINNER = 4 };
/* Rows whose sums stay in registers. With fewer, each sum waits on the last. */
enum { STRIP = 8 };

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

typedef struct {
    ptrdiff_t blocks, inputs, outputs, height, width, threads;
} Shape;

/* Calls CHANNELS(first, count) over the output channels, in groups that fill the registers. */
#define EACH_GROUP(CHANNELS)                                                       \
    for (ptrdiff_t first = 0; first < s.outputs;) {                                \
        ptrdiff_t left = s.outputs - first;                                        \
        if (REGISTERS > 16 && left % 5 == 0) { CHANNELS(first, 5); first += 5; }   \
        else if (REGISTERS > 16 && left >= 4) { CHANNELS(first, 4); first += 4; }  \
        else if (left >= 2) { CHANNELS(first, 2); first += 2; }                    \
        else { CHANNELS(first, 1); first += 1; }                                   \
    }

/* Calls ROWS(first, count) over an even number of `rows`, with counts that the compiler knows. */
#define EACH_STRIP(ROWS)                                                    \
    for (ptrdiff_t first = 0; first < rows;) {                              \
        if (rows - first >= STRIP) { ROWS(first, STRIP); first += STRIP; }  \
        else if (rows - first >= 4) { ROWS(first, 4); first += 4; }         \
        else { ROWS(first, 2); first += 2; }                                \
    }

INLINE ptrdiff_t pooled(ptrdiff_t side) { return (side - SIDE + 1) / 2; }
INLINE ints choose(ints mask, ints yes, ints no) { return (mask & yes) | (~mask & no); }

INLINE float add_lanes(floats v) {
    union { floats whole; quad parts[LANES / 4]; } split = {v};
    quad sum = split.parts[0];
    UNROLL for (int part = 1; part < LANES / 4; part++) sum += split.parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE void pool(const floats corners[4], floats *out, ints *winner) {
    floats best = {0};
    ints corner = (ints){0} + NO_WINNER;
    UNROLL FOR(k, 4) {
        /* The first of equal corners wins and NaN spreads, as in PyTorch. */
        ints better = (corners[k] > best) | (corners[k] != corners[k]);
        best = (floats)choose(better, (ints)corners[k], (ints)best);
        corner = choose(better, (ints){0} + (int)k, corner);
    }
    *out = best;
    *winner = corner;
}

/* The pooled gradient where this corner won, and zero elsewhere. */
INLINE floats share(const floats *gradient, const ints *winner, ptrdiff_t at, int corner) {
    return (floats)((winner[at] == corner) & (ints)gradient[at]);
}

/* Gives `count` rows of sums, from one column of `count` + 4 values for each channel. */
INLINE void gather_strip(const floats *values, ptrdiff_t step, const float *taps, ptrdiff_t channels,
                         floats *out, const int count) {
    floats sums[STRIP];
    UNROLL FOR(k, count) sums[k] = (floats){0};
    ROLLED FOR(channel, channels) {
        const floats *column = values + channel * step;
        UNROLL FOR(dy, SIDE) UNROLL FOR(k, count) sums[k] += taps[channel * SIDE + dy] * column[k + dy];
    }
    UNROLL FOR(k, count) out[k] = sums[k];
}

/* The transpose of `gather_strip`: `count` values of each channel reach `count` + 4 sums. */
INLINE void scatter_strip(const floats *values, ptrdiff_t step, const float *taps, ptrdiff_t channels,
                          floats *out, const int count) {
    floats sums[STRIP + SIDE - 1];
    UNROLL FOR(k, count + SIDE - 1) sums[k] = k < SIDE - 1 ? out[k] : (floats){0};
    ROLLED FOR(channel, channels) {
        const floats *column = values + channel * step;
        UNROLL FOR(dy, SIDE) UNROLL FOR(k, count) sums[k + dy] += taps[channel * SIDE + dy] * column[k];
    }
    UNROLL FOR(k, count + SIDE - 1) out[k] = sums[k];
}

/* Fills `taps` as [output][point][input][row], or for the gradient as [input][point][output][row]. */
static void transform_weights(Shape s, const float *weight, float *taps, int transposed) {
    ptrdiff_t plane = (transposed ? s.outputs : s.inputs) * SIDE;
    FOR(o, s.outputs) FOR(i, s.inputs) FOR(dy, SIDE) {
        ptrdiff_t at = transposed ? i * POINTS * plane + o * SIDE : o * POINTS * plane + i * SIDE;
        taps_to_points(weight + (o * s.inputs + i) * TAPS + dy * SIDE, taps + at + dy, plane);
    }
}

/* One output channel's `count` rows of one tile. `across` is 1 where the tile is cut short. */
INLINE void forward_strip(Shape s, const floats *points, const float *taps, float bias, floats *out,
                          ints *winner, ptrdiff_t across, const int count) {
    floats sums[POINTS][STRIP];
    ROLLED FOR(point, POINTS)
        gather_strip(points + point * s.inputs * s.height, s.height, taps + point * s.inputs * SIDE,
                     s.inputs, sums[point], count);
    ROLLED FOR(row, count / 2) {
        floats top[TILE], bottom[TILE];
        points_to_outputs(&sums[0][2 * row], STRIP, bias, top);
        points_to_outputs(&sums[0][2 * row + 1], STRIP, bias, bottom);
        UNROLL FOR(k, TILE / 2) if (k < across) {
            floats corners[4] = {top[2 * k], top[2 * k + 1], bottom[2 * k], bottom[2 * k + 1]};
            pool(corners, out + row * pooled(s.width) + k, winner + row * pooled(s.width) + k);
        }
    }
}

static void forward_block(Shape s, const floats *x, const float *taps, const float *bias,
                          floats *points, floats *out, ints *winner) {
    ptrdiff_t rows = 2 * pooled(s.height), columns = pooled(s.width), lines = s.inputs * s.height;
    for (ptrdiff_t column = 0; column < columns; column += TILE / 2) {
        ptrdiff_t across = columns - column > 1 ? 2 : 1;
        FOR(line, lines) {
            const floats *start = x + line * s.width + 2 * column;
            floats pixels[POINTS];
            UNROLL FOR(k, POINTS) pixels[k] = start[k < 6 || across > 1 ? k : 5];
            pixels_to_points(pixels, points + line, lines);
        }
        FOR(o, s.outputs) {
#define ROWS(row, count)                                                        \
    forward_strip(s, points + row, taps + o * POINTS * s.inputs * SIDE, bias[o], \
                  out + (o * rows + row) / 2 * columns + column,                \
                  winner + (o * rows + row) / 2 * columns + column, across, count)
            EACH_STRIP(ROWS)
#undef ROWS
        }
    }
}

/* Marks the pixels of a tile that any gradient reaches, from the outputs in `live` that have one.
 * The rest must get exactly zero: an attack takes the sign, and would follow rounding errors.
 */
static void mark_reached(const ints *live, ptrdiff_t rows, ints *reached) {
    FOR(row, rows + SIDE - 1) {
        ints any[TILE] = {{0}};
        FOR(dy, SIDE) if (row >= dy && row - dy < rows)
            UNROLL FOR(k, TILE) any[k] |= live[(row - dy) * TILE + k];
        UNROLL FOR(pixel, POINTS) {
            ints bits = {0};
            UNROLL FOR(k, TILE) if (k <= pixel && pixel < k + SIDE) bits |= any[k];
            reached[row * POINTS + pixel] = (floats)bits != 0;
        }
    }
}

static void input_gradient(Shape s, const floats *gradient, const ints *winner, const float *taps,
                           floats *points, floats *dx) {
    ptrdiff_t rows = 2 * pooled(s.height), columns = pooled(s.width), lines = s.outputs * rows;
    floats *sums = points + POINTS * lines;
    ints *reached = (ints *)(sums + POINTS * s.height), *live = reached + POINTS * s.height;
    memset(dx, 0, sizeof(floats) * s.inputs * s.height * s.width);
    for (ptrdiff_t column = 0; column < columns; column += TILE / 2) {
        ptrdiff_t across = columns - column > 1 ? 2 : 1;
        memset(live, 0, sizeof(ints) * rows * TILE);
        FOR(o, s.outputs) FOR(row, rows) {
            ptrdiff_t line = o * rows + row, at = line / 2 * columns + column;
            floats spread[TILE];
            UNROLL FOR(k, TILE) {
                int corner = line % 2 * 2 + k % 2;
                spread[k] = k / 2 < across ? share(gradient, winner, at + k / 2, corner) : (floats){0};
                live[row * TILE + k] |= (ints)spread[k];
            }
            outputs_to_points(spread, points + line, lines);
        }
        mark_reached(live, rows, reached);
        FOR(i, s.inputs) {
            FOR(point, POINTS) {
                floats *own = sums + point * s.height;
                UNROLL FOR(k, SIDE - 1) own[k] = (floats){0};
#define ROWS(row, count)                                                                            \
    scatter_strip(points + point * lines + row, rows, taps + (i * POINTS + point) * s.outputs * SIDE, \
                  s.outputs, own + row, count)
                EACH_STRIP(ROWS)
#undef ROWS
            }
            FOR(row, rows + SIDE - 1) {
                floats pixels[POINTS], *line = dx + (i * s.height + row) * s.width + 2 * column;
                points_to_pixels(sums + row, s.height, pixels);
                UNROLL FOR(k, POINTS) if (k < 6 || across > 1)
                    line[k] += (floats)((ints)pixels[k] & reached[row * POINTS + k]);
            }
        }
    }
}

/* Spreads one block's pooled gradient over the winning corners, with zeros elsewhere. */
static void unpool(Shape s, const floats *gradient, const ints *winner, floats *spread) {
    ptrdiff_t columns = pooled(s.width);
    FOR(row, s.outputs * pooled(s.height)) FOR(column, columns) UNROLL FOR(k, 4)
        spread[2 * ((2 * row + k / 2) * columns + column) + k % 2] =
            share(gradient, winner, row * columns + column, k);
}

INLINE void weight_gradient(Shape s, const floats *spread, const floats *x, float *dw,
                            const int count) {
    ptrdiff_t rows = 2 * pooled(s.height), columns = 2 * pooled(s.width);
    FOR(i, s.inputs) FOR(dy, SIDE) {
        floats sums[5][SIDE];
        UNROLL FOR(o, count) UNROLL FOR(tap, SIDE) sums[o][tap] = (floats){0};
        FOR(row, rows) ROLLED FOR(column, columns) {
            const floats *pixels = x + (i * s.height + row + dy) * s.width + column;
            UNROLL FOR(o, count) {
                floats g = spread[(o * rows + row) * columns + column];
                UNROLL FOR(tap, SIDE) sums[o][tap] += g * pixels[tap];
            }
        }
        UNROLL FOR(o, count) UNROLL FOR(tap, SIDE)
            dw[(o * s.inputs + i) * TAPS + dy * SIDE + tap] = add_lanes(sums[o][tap]);
    }
}

int lanes(void) { return LANES; }

INLINE ptrdiff_t taps_size(Shape s) { return POINTS * s.outputs * s.inputs * SIDE; }

/* Vectors that one thread needs, for whichever of the three passes needs most. */
INLINE ptrdiff_t own_size(Shape s) {
    ptrdiff_t points = POINTS * s.height * (s.inputs > s.outputs + 3 ? s.inputs : s.outputs + 3);
    ptrdiff_t spread = 4 * s.outputs * pooled(s.height) * pooled(s.width);
    return points > spread ? points : spread;
}

/* Floats of scratch space: each thread's own, and then the transformed weights. */
ptrdiff_t scratch_size(const Shape *shape) {
    return shape->threads * own_size(*shape) * LANES + taps_size(*shape);
}

void forward(const Shape *shape, const floats *x, const float *weight, const float *bias,
             floats *scratch, floats *out, ints *winner) {
    const Shape s = *shape;
    ptrdiff_t image = s.inputs * s.height * s.width;
    ptrdiff_t result = s.outputs * pooled(s.height) * pooled(s.width);
    float *taps = (float *)(scratch + s.threads * own_size(s));
    transform_weights(s, weight, taps, 0);
    EACH_BLOCK FOR(thread, s.threads)
        for (ptrdiff_t block = thread; block < s.blocks; block += s.threads)
            forward_block(s, x + block * image, taps, bias, scratch + thread * own_size(s),
                          out + block * result, winner + block * result);
}

/* `dx` and `dw` may be null. `dw` gets one gradient for each block. */
void backward(const Shape *shape, const floats *x, const float *weight, const floats *gradient,
              const ints *winner, floats *scratch, floats *dx, float *dw) {
    const Shape s = *shape;
    ptrdiff_t image = s.inputs * s.height * s.width;
    ptrdiff_t plane = pooled(s.height) * pooled(s.width), result = s.outputs * plane;
    float *taps = (float *)(scratch + s.threads * own_size(s));
    if (dx) transform_weights(s, weight, taps, 1);
    EACH_BLOCK FOR(thread, s.threads) {
        floats *own = scratch + thread * own_size(s);
        for (ptrdiff_t block = thread; block < s.blocks; block += s.threads) {
            const floats *g = gradient + block * result;
            if (dx) input_gradient(s, g, winner + block * result, taps, own, dx + block * image);
            if (!dw) continue;
            unpool(s, g, winner + block * result, own);
#define CHANNELS(first, count)                                          \
    weight_gradient(s, own + first * 4 * plane, x + block * image, \
                         dw + (block * s.outputs + first) * s.inputs * TAPS, count)
            EACH_GROUP(CHANNELS)
#undef CHANNELS
        }
    }
}
