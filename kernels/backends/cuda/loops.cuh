// The loops of the CUDA kernels. Like loops.py, they move data and hold no formula.
// program.py puts the constants in capitals and steps.cuh before them, and the steps after.

// One slot of a few pairs of inputs. They share the index arithmetic, and one wide access.
struct alignas(GROUP * sizeof(real)) Pack {
    real of[GROUP];
};

extern __shared__ Pack shared[];

constexpr int ROW = 6;  // of the table of planes

struct Slot {
    unsigned along[AXES];
    int place, left, right;
    bool in_use;
};

// The slots that a thread takes one after another: they differ only along the first axis, from
// `top` to before `bottom`. The members of `Slot` count the other axes alone.
struct Column : Slot {
    unsigned top, bottom;
};

// One level of one plane; see planes.py and packing.py. An index of -1 stands for nothing.
// The runner adds a sixth number to each row of the table: the height of a column.
struct Level {
    const int* packed;
    unsigned start[AXES];
    int used[AXES], length[AXES], span[AXES], source_length[AXES], size[AXES], count;
    unsigned height;

    INLINE Level(const int* plane, int levels, int level, const int* shapes, const int* data) {
        packed = data, count = 1, height = plane[level * ROW + 5];
        FOR_EACH(axis, AXES) {
            const int* row = plane + (axis * levels + level) * ROW;
            start[axis] = row[0], used[axis] = row[1], length[axis] = row[2];
            span[axis] = row[3], source_length[axis] = row[4];
            size[axis] = shapes[level * AXES + axis];
            count *= used[axis];
        }
    }

    INLINE int entry(int axis, unsigned number) const { return packed[start[axis] + number]; }

    // Past the last column, `top` is not less than `bottom`.
    INLINE Column column(unsigned number) const {
        Column column = {};
        if (count == 0) return column;
        FOR_EACH(back, AXES - 1) {
            const unsigned radix = used[AXES - 1 - back];
            column.along[AXES - 1 - back] = number % radix, number /= radix;
        }
        column.top = number * height, column.in_use = true;
        column.bottom = column.top + height < unsigned(used[0]) ? column.top + height : used[0];
        FOR_EACH(axis, AXES) if (axis > 0) {
            const unsigned at = column.along[axis];
            const int left = entry(axis, at);
            column.place = column.place * length[axis] + at;
            column.left = column.left * size[axis] + left;
            column.right = column.right * size[axis] + entry(axis, length[axis] + at);
            column.in_use &= left >= 0;
        }
        return column;
    }

    INLINE Slot slot(const Column& column, unsigned row) const {
        int places = 1, pixels = 1;
        FOR_EACH(axis, AXES) if (axis > 0) places *= length[axis], pixels *= size[axis];
        Slot slot = column;
        const int left = entry(0, row);
        slot.along[0] = row, slot.in_use = left >= 0;
        slot.place += row * places;
        slot.left += left * pixels;
        slot.right += entry(0, length[0] + row) * pixels;
        return slot;
    }

    // From this entry on, each slot has the place that it reads under a filter position.
    INLINE unsigned sources(int axis, int position) const {
        return 2 * length[axis] + entry(axis, 3 * length[axis] + position);
    }
};

// What the steps of one level work on.
struct Pass {
    Terms left[GROUP], right[GROUP];
    const real* constants;
    const wide* buffers;
    Pack* planes;
    int slots;
    const Pack* inlet;
    wide inlet_length;

    // Each has a zero before it, which windows read for padding. That is quicker than a branch.
    INLINE Pack* buffer(int number) const { return planes + offset(buffers[number]) * slots + 1; }
    INLINE const Pack* kept(int result) const { return inlet + result * inlet_length; }
};

INLINE Terms at(const Terms& terms, int pixel) { return Terms{terms.all, terms.first + pixel, terms.stride}; }

INLINE void run_level(int kind, const Level& level, const Pass& pass);
INLINE void run_layer(int kind, real (&k)[REGISTERS], Terms left, Terms right, const real* constants);

// Add a plane to the pooled covariance. A thread owns the pooled pairs of one left pixel, so no two
// threads add to one entry, and the order of the sum is fixed.
INLINE void pool(const Level& outlet, const Pack* k, Pack* pooled) {
    int members = 1;
    FOR_EACH(axis, AXES) members *= outlet.span[axis];
    for (int window = threadIdx.x; window < outlet.count / members; window += blockDim.x) {
        for (int member = 0; member < members; member++) {
            int windows_left = window, members_left = member, from = 0, to = 0, missing = 0;
            FOR_EACH(axis, AXES) {
                const int span = outlet.span[axis], windows = outlet.used[axis] / span;
                int later_windows = 1, later_members = 1;
                FOR_EACH(later, AXES) if (later > axis) {
                    later_windows *= outlet.used[later] / outlet.span[later];
                    later_members *= outlet.span[later];
                }
                const int slot = windows_left / later_windows * span + members_left / later_members;
                windows_left %= later_windows, members_left %= later_members;
                const int place = outlet.entry(axis, slot);
                to = to * windows * windows + place, missing |= place;
                from = from * outlet.source_length[axis] + outlet.entry(axis, 2 * outlet.length[axis] + slot);
            }
            if (missing < 0) continue;
            Pack sum = pooled[to];
            const Pack value = k[from];
            FOR_EACH(pair, GROUP) sum.of[pair] += value.of[pair];
            pooled[to] = sum;
        }
    }
}

// Sum each of a thread's values over the block, into the first thread's.
INLINE void reduce(double (&sums)[RESULTS * GROUP]) {
    double* all = reinterpret_cast<double*>(shared);
    FOR_EACH(n, RESULTS * GROUP) all[n * blockDim.x + threadIdx.x] = sums[n];
    __syncthreads();
    for (unsigned count = blockDim.x; count > 1; count = (count + 1) / 2) {
        const unsigned partner = threadIdx.x + (count + 1) / 2;
        if (partner < count) FOR_EACH(n, RESULTS * GROUP) {
            all[n * blockDim.x + threadIdx.x] = sums[n] += all[n * blockDim.x + partner];
        }
        __syncthreads();
    }
}

// One stage. A block takes a group of pairs through every layer, for every `chunks`-th plane.
// A row of `program` is (kind, level, first term, first constant, inlet, buffers...). The last row
// has no steps, and names the buffers of the results. They are added to `kept` from `outlet` on, or
// if that is negative, summed into `totals`, of shape (chunks, results, pairs). `earlier` is `kept`
// too, for reading what other stages put there.
extern "C" __global__ void __launch_bounds__(256) body(
    const wide* __restrict__ program, wide rows, wide columns, const real* __restrict__ constants,
    const int* __restrict__ shapes, const int* __restrict__ table, wide planes, wide levels,
    const int* __restrict__ data, const real* __restrict__ left, const real* __restrict__ right,
    wide row_length, const wide* __restrict__ pairs, wide pair_count, wide chunks,
    Pack* workspace, wide buffers, wide slots, const Pack* __restrict__ earlier,
    Pack* kept, wide kept_length, wide outlet, double* totals
) {
    Pass pass;
    pass.planes = IN_SHARED ? shared : workspace + blockIdx.x * buffers * slots;
    pass.slots = slots, pass.inlet_length = kept_length;
    const wide groups = (pair_count + GROUP - 1) / GROUP;
    for (wide item = blockIdx.x; item < groups * chunks; item += gridDim.x) {
        const wide group = item / chunks, chunk = item % chunks;
        int first[GROUP], second[GROUP];
        FOR_EACH(pair, GROUP) {  // the last group is filled up with its last pair
            const wide number = group * GROUP + pair < pair_count ? group * GROUP + pair : pair_count - 1;
            first[pair] = pairs[number], second[pair] = pairs[pair_count + number];
        }

        for (int number = threadIdx.x; number < buffers; number += blockDim.x) {
            pass.planes[number * slots] = Pack{};
        }
        __syncthreads();

        double sums[RESULTS * GROUP] = {};
        for (wide plane = chunk; plane < planes; plane += chunks) {
            const int* strands = table + plane * AXES * levels * ROW;
            const wide* row = program;
            for (; row < program + (rows - 1) * columns; row += columns) {
                const Level level(strands, levels, row[1], shapes, data);
                offset pixels = 1;
                FOR_EACH(axis, AXES) pixels *= level.size[axis];
                FOR_EACH(pair, GROUP) {  // each term has a zero before its pixels
                    pass.left[pair] = Terms{left, offset(first[pair] * row_length + row[2] + 1), pixels + 1};
                    pass.right[pair] = Terms{right, offset(second[pair] * row_length + row[2] + 1), pixels + 1};
                }
                pass.constants = constants + row[3], pass.buffers = row + 5;
                pass.inlet = earlier + group * RESULTS * kept_length + row[4];
                run_level(row[0], level, pass);
                __syncthreads();
            }

            const Level last(strands, levels, levels - 1, shapes, data);
            pass.buffers = row + 5;
            FOR_EACH(result, RESULTS) {
                const Pack* k = pass.buffer(result);
                if (outlet >= 0) {
                    pool(last, k, kept + (group * RESULTS + result) * kept_length + outlet);
                } else for (int slot = threadIdx.x; slot < last.count; slot += blockDim.x) {
                    const Pack value = k[slot];
                    FOR_EACH(pair, GROUP) sums[result * GROUP + pair] += value.of[pair];
                }
            }
            __syncthreads();
        }

        if (outlet >= 0) continue;
        reduce(sums);
        if (threadIdx.x == 0) FOR_EACH(result, RESULTS) FOR_EACH(pair, GROUP) {
            const wide number = group * GROUP + pair;
            if (number < pair_count) {
                totals[(chunk * RESULTS + result) * pair_count + number] = sums[result * GROUP + pair];
            }
        }
    }
}

// The layers after the readout, on `kernels` in place: a thread for each entry. A row of `program`
// is (kind, first term, first constant). `left` is (height, terms) and `right` is (terms, width).
extern "C" __global__ void __launch_bounds__(256) head(
    const wide* __restrict__ program, wide rows, const real* __restrict__ constants, real* kernels,
    const real* __restrict__ left, const real* __restrict__ right, wide height, wide width, wide terms
) {
    const wide entry = wide(blockIdx.x) * blockDim.x + threadIdx.x;
    if (entry >= height * width) return;
    const Terms own = {left, offset(entry / width * terms), 1};
    const Terms other = {right, offset(entry % width), offset(width)};
    real k[REGISTERS] = {};
    FOR_EACH(result, RESULTS) k[KERNEL + result] = kernels[result * height * width + entry];
    for (const wide* row = program; row < program + 3 * rows; row += 3) {
        run_layer(row[0], k, own.from(row[1]), other.from(row[1]), constants + row[2]);
    }
    FOR_EACH(result, RESULTS) kernels[result * height * width + entry] = k[KERNEL + result];
}
