// The loops over sheets (see compiler/sheets.py). They move data and hold no formula.

// A thread takes every so many of a sheet's entries.
#define FOR_OWN(entry, count)                                                   \
    for (wide entry = wide(blockIdx.x) * blockDim.x + threadIdx.x; entry < (count); \
         entry += wide(gridDim.x) * blockDim.x)

// Call `at(row, column)` for each entry. If it is `recurrent`, one thread takes all the entries
// of a diagonal in turn, since each reads the one before. It starts in a sequence's first row, and
// wraps round at the last column, so that neighbouring threads read neighbouring entries.
template <class Work> INLINE void for_entries(
    wide height, wide width, const bool* left_has_earlier, bool recurrent, Work at
) {
    FOR_OWN(entry, height * width) {
        wide row = entry / width, column = entry % width;
        if (recurrent && left_has_earlier[row]) continue;
        do {
            at(row, column);
            row++;
            column = column + 1 == width ? 0 : column + 1;
        } while (recurrent && row < height && left_has_earlier[row]);
    }
}

// The rows of `count` sparse matrices, one above another. With no `starts`, it is the identity.
struct Sparse {
    const wide *starts, *columns;
    const real* weights;
    INLINE wide start(wide row) const { return starts ? starts[row] : row; }
    INLINE wide column(wide entry) const { return starts ? columns[entry] : entry; }
    INLINE real weight(wide entry) const { return starts ? weights[entry] : real(1); }
};

// The sum of A sheet B^T; see Machine.between. A side that does not move is the identity.
INLINE void sum_between(
    Sparse left, Sparse right, wide count, const real* __restrict__ sheet, wide sheet_width,
    real* __restrict__ result, wide height, wide width
) {
    FOR_OWN(entry, height * width) {
        real total = 0;
        for (wide matrix = 0; matrix < count; matrix++) {
            const wide a = matrix * height + entry / width, b = matrix * width + entry % width;
            for (wide i = left.start(a); i < left.start(a + 1); i++) {
                const real* row = sheet + left.column(i) * sheet_width;
                real along = 0;
                for (wide j = right.start(b); j < right.start(b + 1); j++) {
                    along += right.weight(j) * row[right.column(j)];
                }
                total += left.weight(i) * along;
            }
        }
        result[entry] = total;
    }
}
