// The loops that run one formula forward and backward (see adjoint_source.py, which defines the
// counts, `values` and `gradients`). They hold no formula.
//
// A covariance is a matrix of `bands` times `height` rows. The left's terms are (terms, rows), and
// the right's are (terms, bands, columns).
//
// The gradient in a term is a sum along a row or a column. Each of its `lanes` is one thread, which
// takes every so many entries and writes a sum of its own. So no order depends on the timing.

#define OPERANDS                                                                        \
    wide bands, wide height, wide width, const real* __restrict__ constants,            \
    const real* __restrict__ k12, const real* __restrict__ other,                       \
    const real* __restrict__ left, const real* __restrict__ right
#define AT(band, row, column)                                                           \
    k12, other, (row) * width + (column), Terms{left, row, bands * height},             \
    Terms{right, (band) * width + (column), bands * width}, constants

// `results` is (VALUES, rows, columns).
extern "C" __global__ void __launch_bounds__(256) operation(OPERANDS, real* __restrict__ results) {
    const wide size = bands * height * width;
    FOR_OWN(entry, size) {
        const wide row = entry / width, column = entry % width;
        real found[VALUES];
        values(AT(row / height, row, column), found);
        FOR_EACH(n, VALUES) results[n * size + entry] = found[n];
    }
}

// `in_operands` is (IN_OPERANDS, rows, columns), and `sums` is (DOWN, bands, lanes, columns).
extern "C" __global__ void __launch_bounds__(256) adjoint_down(
    OPERANDS, const real* __restrict__ seeds, wide lanes, real* __restrict__ sums,
    real* __restrict__ in_operands
) {
    const wide size = bands * height * width, count = bands * lanes * width;
    FOR_OWN(own, count) {
        const wide band = own / width / lanes, lane = own / width % lanes, column = own % width;
        real totals[ROOM] = {};
        for (wide row = band * height + lane; row < (band + 1) * height; row += lanes) {
            const wide entry = row * width + column;
            real found[ROOM];
            gradients(AT(band, row, column), seeds[entry], found);
            FOR_EACH(n, IN_OPERANDS) in_operands[n * size + entry] = found[n];
            FOR_EACH(n, DOWN) totals[n] += found[IN_OPERANDS + n];
        }
        FOR_EACH(n, DOWN) sums[n * count + own] = totals[n];
    }
}

// `sums` is (ACROSS, rows, lanes).
extern "C" __global__ void __launch_bounds__(256) adjoint_across(
    OPERANDS, const real* __restrict__ seeds, wide lanes, real* __restrict__ sums
) {
    const wide count = bands * height * lanes;
    FOR_OWN(own, count) {
        const wide row = own / lanes, band = row / height;
        real totals[ROOM] = {};
        for (wide column = own % lanes; column < width; column += lanes) {
            real found[ROOM];
            gradients(AT(band, row, column), seeds[row * width + column], found);
            FOR_EACH(n, ACROSS) totals[n] += found[IN_OPERANDS + DOWN + n];
        }
        FOR_EACH(n, ACROSS) sums[n * count + own] = totals[n];
    }
}
