// The whole block copies a row to shared memory, once it has done with the last one.
template <int LEN, class T> __device__ __forceinline__ void keep_row(T* to, const T* from) {
    constexpr int PACK = 16 / sizeof(T), WHOLE = LEN / PACK * PACK;
    __syncthreads();
#pragma unroll 4
    for (int at = threadIdx.x * PACK; at < WHOLE; at += THREADS * PACK) start_copy<16>(to + at, from + at, true);
    end_copies();
    if (WHOLE + threadIdx.x < LEN) to[WHOLE + threadIdx.x] = from[WHOLE + threadIdx.x];
    await_copies<0>();
    __syncthreads();
}
