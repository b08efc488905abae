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

// `span(g)` gives the rows of group `g`. A whole warp counts through their tiles.
template <class Spans> struct GroupsOfRows : EvenParts {
    Spans span;

    __device__ ix count(int height) const { return batches > 0 ? least(rows, pieces(rows, height) + batches - 1) : 0; }
    __device__ Part find(int height, ix wanted) const {
        const int lane = threadIdx.x % 32;
        Part found = {-1};
#pragma unroll 4
        for (ix first = 0; first < batches; first += 32) {
            const Span own = span(least(first + lane, batches - 1));
            const ix tiles = first + lane < batches ? pieces(own.end - own.start, height) : 0;
            ix so_far = tiles;
#pragma unroll
            for (int gap = 1; gap < 32; gap *= 2) {
                const ix earlier = __shfl_up_sync(~0u, so_far, gap);
                if (lane >= gap) so_far += earlier;
            }
            const int finder = __ffs(__ballot_sync(~0u, so_far - tiles <= wanted && wanted < so_far)) - 1;
            const auto tell = [&](ix value) { return __shfl_sync(~0u, value, finder); };
            if (finder >= 0)
                found = {first + finder, {tell(own.start + (wanted - (so_far - tiles)) * height), tell(own.end)}, {0, depth}};
            wanted -= __shfl_sync(~0u, so_far, 31);
        }
        return found;
    }
};
