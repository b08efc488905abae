// Joins what threads and blocks have reduced of each column. A part is a row of COLUMNS partial results.

// Leaves the block's part. Each group of LANES threads has had rows of its own, in turns of WIDTH columns a thread.
template <int COLUMNS, int LANES, int TURNS, int WIDTH, class Op>
__device__ __forceinline__ void leave_part(const float (&own)[TURNS][WIDTH], float* part, Op op, char* stage) {
    constexpr int TURN = LANES * WIDTH;
    float* const groups = (float*)stage;
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        __syncthreads();
#pragma unroll
        for (int e = 0; e < WIDTH; e++) groups[threadIdx.x * WIDTH + e] = own[turn][e];
        __syncthreads();
        for (int at = threadIdx.x; at < TURN && turn * TURN + at < COLUMNS; at += THREADS) {
            float total = groups[at];
#pragma unroll
            for (int group = 1; group < THREADS / LANES; group++) total = op(total, groups[group * TURN + at]);
            part[turn * TURN + at] = total;
        }
    }
}

// Four neighbouring columns of `count` parts that other blocks have written. There are at most MOST.
template <int COLUMNS, int MOST, class Op>
__device__ __forceinline__ Vectorised<float, 4> join_columns(const float* parts, int count, float start, Op op) {
    constexpr int AHEAD = 10;
    Vectorised<float, 4> total = {{start, start, start, start}};
#pragma unroll 1
    for (int first = 0; first < MOST; first += AHEAD) {
        float4 loaded[AHEAD];
#pragma unroll
        for (int a = 0; a < AHEAD; a++) loaded[a] = __ldcg((const float4*)(parts + least(first + a, count - 1) * COLUMNS));
#pragma unroll
        for (int a = 0; a < AHEAD; a++) {
            const float4 x = loaded[a];
            if (first + a < count) total = {{op(total[0], x.x), op(total[1], x.y), op(total[2], x.z), op(total[3], x.w)}};
        }
    }
    return total;
}
