// The instructions that feed and run the tensor cores, from compute capability 8.0. A whole warp calls each.
//
// In a matrix of 8 x 8, lane `l` holds the two elements of row `l / 4` from column `l % 4 * 2`. A left operand of
// 16 x 16 is four of those, first down and then across. A sum of 16 x 8 is two, one below the other.

// Adds the product of `left` with the 16 x 8 matrix whose transpose is `right`.
template <class T> __device__ void multiply(float (&sum)[4], const unsigned (&left)[4], const unsigned* right);

// Two neighbouring half floats.
template <class T> __device__ unsigned pair_of(float first, float second);

#define DEFINE_FOR(T)                                                                                                \
    template <> __device__ __forceinline__ void multiply<T>(float (&sum)[4], const unsigned (&left)[4],              \
                                                            const unsigned* right) {                                 \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T ".f32 "                                               \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                        \
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                                 \
            : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));                 \
    }                                                                                                                \
    template <> __device__ __forceinline__ unsigned pair_of<T>(float first, float second) {                          \
        unsigned pair;                                                                                               \
        asm("cvt.rn." #T "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));                               \
        return pair;                                                                                                 \
    }

DEFINE_FOR(f16)
DEFINE_FOR(bf16)

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Loads four matrices of 8 x 8 from shared memory, or their transposes.
// Lane `l` points to row `l % 8` of matrix `l / 8`.
template <bool TRANSPOSED> __device__ __forceinline__ void load_four(unsigned (&four)[4], const void* row) {
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                     : "r"(shared_address(row)) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                     : "r"(shared_address(row)) : "memory");
}

// Starts a copy of 4 or 16 bytes to shared memory. Unless it `is_live`, it reads nothing, and writes zeros.
template <int BYTES> __device__ __forceinline__ void start_copy(void* to, const void* from, bool is_live) {
    const unsigned address = shared_address(to), read = is_live ? BYTES : 0;
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(read) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(read) : "memory");
}

// Waits for this thread's copies.
__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ __forceinline__ float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}
