// Joins what several threads or blocks have reduced of a strip of columns. Thread `c` gets the result of column `c`.

// Each thread has WIDTH neighbouring columns, and neighbouring threads have the next ones, round and round.
template <int STRIP, class T, int WIDTH, class Op> __device__ T join_threads(T (&own)[WIDTH], Op op, char* stage) {
    constexpr int ABREAST = STRIP / WIDTH, GROUP = ABREAST < 32 ? 32 : ABREAST;
    T* const groups = (T*)stage;
    __syncthreads();
#pragma unroll
    for (int e = 0; e < WIDTH; e++) {
#pragma unroll
        for (int gap = ABREAST; gap < 32; gap *= 2) own[e] = op(own[e], __shfl_xor_sync(~0u, own[e], gap));
        if (threadIdx.x % GROUP < ABREAST) groups[threadIdx.x / GROUP * STRIP + threadIdx.x % GROUP * WIDTH + e] = own[e];
    }
    __syncthreads();
    T total = groups[threadIdx.x % STRIP];
#pragma unroll
    for (int group = 1; group < THREADS / GROUP; group++) total = op(total, groups[group * STRIP + threadIdx.x % STRIP]);
    return total;
}

// Other blocks have written `parts`, a strip each.
template <int STRIP, int PARTS, class T, class Op> __device__ T join_parts(const T* parts, T start, Op op, char* stage) {
    T own[1] = {start};
#pragma unroll 12
    for (int at = threadIdx.x; at < PARTS * STRIP; at += THREADS) own[0] = op(own[0], __ldcg(parts + at));
    return join_threads<STRIP>(own, op, stage);
}
