/* A 5x5 convolution, 2x2 max-pool and ReLU in one pass, with its gradients.
 *
 * Library convolutions fill a vector with channels, and the CNN has only 1 to 20 of those.
 * Here a vector holds the same pixel of LANES images, so every lane does useful work.
 * Tensors are [block][channel][row][column][lane]; weights are as PyTorch keeps them.
 * Blocks share nothing, so the number of threads does not change a result.
 */
#include <string.h>

#include "vectors.h"

enum { SIDE = 5, TAPS = SIDE * SIDE, NO_WINNER = 4 };
/* Columns whose input gradient stays in registers. With fewer, each sum waits on the last. */
enum { STRIP = 8 };

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

typedef struct {
    ptrdiff_t blocks, inputs, outputs, height, width, threads;
} Shape;

/* Calls TILE(first, count) over the output channels, in tiles that fill the registers. */
#define EACH_TILE(TILE)                                                        \
    for (ptrdiff_t first = 0; first < s.outputs;) {                            \
        ptrdiff_t left = s.outputs - first;                                    \
        if (REGISTERS > 16 && left % 5 == 0) { TILE(first, 5); first += 5; }   \
        else if (REGISTERS > 16 && left >= 4) { TILE(first, 4); first += 4; }  \
        else if (left >= 2) { TILE(first, 2); first += 2; }                    \
        else { TILE(first, 1); first += 1; }                                   \
    }

INLINE ptrdiff_t pooled(ptrdiff_t side) { return (side - SIDE + 1) / 2; }
INLINE ptrdiff_t padded_width(Shape s) { return (2 * pooled(s.width) + STRIP - 1) / STRIP * STRIP; }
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

INLINE void forward_tile(Shape s, const floats *x, const float *weight, const float *bias,
                         floats *out, ints *winner, const int count) {
    ptrdiff_t rows = pooled(s.height), columns = pooled(s.width);
    FOR(row, rows) FOR(column, columns) {
        floats sums[5][4];
        UNROLL FOR(o, count) UNROLL FOR(k, 4) sums[o][k] = (floats){0} + bias[o];
        FOR(i, s.inputs) _Pragma("GCC unroll 1") FOR(dy, SIDE) {
            const floats *top = x + (i * s.height + 2 * row + dy) * s.width + 2 * column;
            const floats *bottom = top + s.width;
            UNROLL FOR(dx, SIDE) UNROLL FOR(o, count) {
                float w = weight[(o * s.inputs + i) * TAPS + dy * SIDE + dx];
                sums[o][0] += w * top[dx];
                sums[o][1] += w * top[dx + 1];
                sums[o][2] += w * bottom[dx];
                sums[o][3] += w * bottom[dx + 1];
            }
        }
        UNROLL FOR(o, count) {
            ptrdiff_t at = (o * rows + row) * columns + column;
            pool(sums[o], out + at, winner + at);
        }
    }
}

/* Spreads one block's pooled gradient over the winning corners, with zeros elsewhere. */
static void unpool(Shape s, const floats *gradient, const ints *winner, floats *spread) {
    ptrdiff_t columns = pooled(s.width), stride = padded_width(s);
    FOR(row, s.outputs * pooled(s.height)) {
        floats *top = spread + 2 * row * stride;
        FOR(column, columns) UNROLL FOR(k, 4) {
            ptrdiff_t at = row * columns + column;
            top[k / 2 * stride + 2 * column + k % 2] =
                (floats)((winner[at] == (int)k) & (ints)gradient[at]);
        }
        for (ptrdiff_t column = 2 * columns; column < stride; column++)
            top[column] = top[stride + column] = (floats){0};
    }
}

static void input_gradient(Shape s, const floats *spread, const float *weight, floats *dx) {
    ptrdiff_t rows = 2 * pooled(s.height), stride = padded_width(s);
    memset(dx, 0, sizeof(floats) * s.inputs * s.height * s.width);
    for (ptrdiff_t start = 0; start < stride; start += STRIP) FOR(row, s.height) FOR(i, s.inputs) {
        floats sums[STRIP + SIDE - 1];
        UNROLL FOR(k, STRIP + SIDE - 1) sums[k] = (floats){0};
        FOR(dy, SIDE) {
            if (row < dy || row - dy >= rows) continue;
            FOR(o, s.outputs) {
                const floats *g = spread + (o * rows + row - dy) * stride + start;
                const float *w = weight + (o * s.inputs + i) * TAPS + dy * SIDE;
                UNROLL FOR(tap, SIDE) UNROLL FOR(k, STRIP) sums[k + tap] += w[tap] * g[k];
            }
        }
        floats *line = dx + (i * s.height + row) * s.width + start;
        UNROLL FOR(k, STRIP + SIDE - 1) if (start + k < s.width) line[k] += sums[k];
    }
}

INLINE void weight_gradient_tile(Shape s, const floats *spread, const floats *x, float *dw,
                                 const int count) {
    ptrdiff_t rows = 2 * pooled(s.height), columns = 2 * pooled(s.width), stride = padded_width(s);
    FOR(i, s.inputs) FOR(dy, SIDE) {
        floats sums[5][SIDE];
        UNROLL FOR(o, count) UNROLL FOR(tap, SIDE) sums[o][tap] = (floats){0};
        FOR(row, rows) _Pragma("GCC unroll 1") FOR(column, columns) {
            const floats *pixels = x + (i * s.height + row + dy) * s.width + column;
            UNROLL FOR(o, count) {
                floats g = spread[(o * rows + row) * stride + column];
                UNROLL FOR(tap, SIDE) sums[o][tap] += g * pixels[tap];
            }
        }
        UNROLL FOR(o, count) UNROLL FOR(tap, SIDE)
            dw[(o * s.inputs + i) * TAPS + dy * SIDE + tap] = add_lanes(sums[o][tap]);
    }
}

int lanes(void) { return LANES; }

/* Floats of scratch space that `backward` needs for each thread. */
ptrdiff_t scratch_size(const Shape *shape) {
    return shape->outputs * 2 * pooled(shape->height) * padded_width(*shape) * LANES;
}

void forward(const Shape *shape, const floats *x, const float *weight, const float *bias,
             floats *out, ints *winner) {
    const Shape s = *shape;
    ptrdiff_t plane = pooled(s.height) * pooled(s.width);
    EACH_BLOCK FOR(block, s.blocks) {
#define TILE(first, count)                                                                      \
    forward_tile(s, x + block * s.inputs * s.height * s.width, weight + first * s.inputs * TAPS, \
                 bias + first, out + (block * s.outputs + first) * plane,                       \
                 winner + (block * s.outputs + first) * plane, count)
        EACH_TILE(TILE)
#undef TILE
    }
}

/* `dx` and `dw` may be null. `dw` gets one gradient for each block. */
void backward(const Shape *shape, const floats *x, const float *weight, const floats *gradient,
              const ints *winner, floats *scratch, floats *dx, float *dw) {
    const Shape s = *shape;
    ptrdiff_t image = s.inputs * s.height * s.width;
    ptrdiff_t result = s.outputs * pooled(s.height) * pooled(s.width);
    ptrdiff_t plane = 2 * pooled(s.height) * padded_width(s);
    EACH_BLOCK FOR(thread, s.threads) {
        floats *spread = scratch + thread * s.outputs * plane;
        for (ptrdiff_t block = thread; block < s.blocks; block += s.threads) {
            unpool(s, gradient + block * result, winner + block * result, spread);
            if (dx) input_gradient(s, spread, weight, dx + block * image);
#define TILE(first, count)                                             \
    weight_gradient_tile(s, spread + first * plane, x + block * image, \
                         dw + (block * s.outputs + first) * s.inputs * TAPS, count)
            if (dw) EACH_TILE(TILE)
#undef TILE
        }
    }
}
