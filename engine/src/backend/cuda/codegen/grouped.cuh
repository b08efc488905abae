// Grouped GEMMs, where `span(g)` gives the rows or, BY_DEPTH, the part of the depth that group `g` has.
// `find` is that of `slot.cuh`, for the rows of the left operand.

template <class T, class Out> struct Gemm {
    // Both have a row for each row or column of `out`, and a column for each position of the depth.
    Matrix<const T> left, right;
    Matrix<Out> out;
    ix rows, columns, depth;

    __device__ void store(ix row, ix column, decltype(widen(T())) sum) const {
        out.at(row)[column * out.column_step] = narrow<Out>(sum);
    }

    template <bool BY_DEPTH> __device__ Gemm within(Span span) const {
        Gemm part = *this;
        if (BY_DEPTH) {
            part.left.start += span.start * left.column_step;
            part.right.start += span.start * right.column_step;
        } else {
            part.left.start = left.at(span.start);
            part.out.start = out.at(span.start);
        }
        (BY_DEPTH ? part.depth : part.rows) = span.end - span.start;
        return part;
    }
};

// In any type and at any strides, with a thread for each element.
template <class T, class Real, bool BY_DEPTH, class Spans, class Whole, class Find>
__device__ void scalar_gemm(ix groups, Spans span, Whole whole, Find find) {
    const ix rows = whole(0).rows, columns = whole(0).columns, count = (BY_DEPTH ? groups : groups > 0) * rows * columns;
    await_earlier_kernels();
    trigger_dependent_launch();
    for (ix at = blockIdx.x * THREADS + threadIdx.x; at < count; at += gridDim.x * THREADS) {
        ix row = at / columns % rows, group = at / columns / rows;
        for (ix last = groups - 1; !BY_DEPTH && group < last;) {
            const ix middle = (group + last) / 2;
            if (span(middle).end <= row) group = middle + 1;
            else last = middle;
        }
        const auto own = whole(group).template within<BY_DEPTH>(span(group));
        if (!BY_DEPTH) row -= span(group).start;
        if (row < 0 || row >= own.rows) continue;
        const T *left = find(own.left.at(row)), *right = own.right.at(at % columns);
        const ix depth = left ? own.depth : 0;
        Real sum = 0;
        for (ix d = 0; d < depth; d++)
            sum = mul_add(widen(left[d * own.left.column_step]), widen(right[d * own.right.column_step]), sum);
        own.store(row, at % columns, sum);
    }
}
