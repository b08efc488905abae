// How the tiles of `gemm.cuh` are spread over a batch of products, or over groups.

// The part of a product that one tile is in.
struct Part {
    // Past the last tile, it is -1.
    ix batch;
    // From the tile's first row to the end of its group, and the group's part of the depth.
    Span rows, depth;
};

// A batch of products of equal extents.
struct EvenParts {
    static constexpr int SLAB = 0;
    ix batches, rows, depth;

    __device__ ix count(int height) const { return batches * pieces(rows, height); }
    __device__ Part find(int height, ix number) const {
        const ux down = pieces(rows, height);
        return {(ix)(number / down), {(ix)(number % down) * height, rows}, {0, depth}};
    }
    // What `tile` has from its row `first` on.
    __device__ Part from(const Part& tile, int first) const { return {tile.batch, {tile.rows.start + first, tile.rows.end}}; }
};

// The same if all share their right operand. Their rows then lie end to end in slabs, and a tile may have those of several.
template <int ROWS> struct PackedParts : EvenParts {
    static constexpr int SLAB = ROWS;

    __device__ ix padded() const { return pieces(rows, SLAB) * SLAB; }
    __device__ ix count(int height) const { return pieces(batches * padded(), height); }
    __device__ Part find(int height, ix number) const { return {0, {number * height, batches * padded()}, {0, depth}}; }
    __device__ Part from(const Part& tile, int first) const {
        const ux at = tile.rows.start + first;
        return at < (ux)tile.rows.end ? Part{(ix)(at / padded()), {(ix)(at % padded()), rows}} : Part{};
    }
};

// `span(g)` gives the part of the depth that group `g` has.
template <class Spans> struct GroupsOfDepth : EvenParts {
    Spans span;

    __device__ Part find(int height, ix number) const {
        const Part part = EvenParts::find(height, number);
        return {part.batch, part.rows, span(part.batch)};
    }
};

// `span(g)` gives the rows of group `g`. A whole warp counts through their tiles, 32 groups at a time. It must be asked for them in
// rising order, and goes on from the last.
template <class Spans> struct GroupsOfRows : EvenParts {
    Spans span;
    // The first of those groups, this lane's rows among them, and the tiles up to the end of this lane's group and of them all.
    ix first = -32;
    Span own = {};
    ix so_far = 0, total = 0;

    __device__ ix count(int height) const { return batches > 0 ? least(rows, pieces(rows, height) + batches - 1) : 0; }
    __device__ Part find(int height, ix wanted) {
        const int lane = threadIdx.x % 32;
        while (wanted >= total) {
            if (first + 32 >= batches) return {-1};
            first += 32;
            own = first + lane < batches ? span(first + lane) : Span{};
            so_far = pieces(own.end - own.start, height);
#pragma unroll
            for (int gap = 1; gap < 32; gap *= 2) {
                const ix earlier = __shfl_up_sync(~0u, so_far, gap);
                if (lane >= gap) so_far += earlier;
            }
            so_far += total;
            total = __shfl_sync(~0u, so_far, 31);
        }
        const int finder = __ffs(__ballot_sync(~0u, wanted < so_far)) - 1;
        const ix start = own.start + (wanted - so_far + pieces(own.end - own.start, height)) * height;
        return {first + finder, {__shfl_sync(~0u, start, finder), __shfl_sync(~0u, own.end, finder)}, {0, depth}};
    }
};
