// The whole block copies a row to shared memory, once it has done with the last one.
template <int LEN, class T> __device__ __forceinline__ void keep_row(T* to, const T* from) {
    constexpr int LOAD_WIDTH = 16 / sizeof(T), WHOLE = LEN / LOAD_WIDTH * LOAD_WIDTH;
    __syncthreads();
#pragma unroll 4
    for (int at = threadIdx.x * LOAD_WIDTH; at < WHOLE; at += THREADS * LOAD_WIDTH) start_copy<16>(to + at, from + at, 16);
    if (WHOLE + threadIdx.x < LEN) to[WHOLE + threadIdx.x] = from[WHOLE + threadIdx.x];
    await_copies();
    __syncthreads();
}
