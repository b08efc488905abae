// Matrices as the tensor cores hold them in a warp's registers, from compute capability 8.0.
//
// In a matrix of 8 x 8, lane `l` holds the two elements of row `l / 4` from column `l % 4 * 2`. A left operand of
// 16 x 16 is four of those, first down and then across. A sum of 16 x 8 is two, one below the other.

// A warp's 16 rows of sums. A lane has those for which `row(i)` and `column(i)` hold.
template <int WIDTH> struct Sums {
    static constexpr int COUNT = WIDTH / 2;
    float all[COUNT];

    __device__ float& operator[](int i) { return all[i]; }
    // Which of a lane's two rows.
    static __device__ int half(int i) { return i / 2 % 2; }
    static __device__ int row(int i) { return threadIdx.x % 32 / 4 + half(i) * 8; }
    static __device__ int column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

    // Writes the rows below `end`, each times its factor, as far as an even number of `columns`.
    template <class T>
    __device__ void write(Matrix<T> out, ix first_row, ix end, const float (&factors)[2], ix columns = WIDTH) {
#pragma unroll
        for (int i = 0; i < COUNT; i += 2) {
            if (!out.start || first_row + row(i) >= end || column(i) >= columns) continue;
            T* const place = out.at(first_row + row(i), column(i));
            const float first = all[i] * factors[half(i)], second = all[i + 1] * factors[half(i)];
            if constexpr (sizeof(T) == sizeof(float)) *(float2*)place = {first, second};
            else *(unsigned*)place = pair_of<T>(first, second);
        }
    }
};

// A warp's 16 rows of half floats, as left operands.
template <class T, int WIDTH> struct OwnRows {
    unsigned blocks[WIDTH / 16][4];

    // Rows outside `live` are zeros.
    __device__ void read(Matrix<const T> matrix, ix first_row, Span live) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++) {
            const ix row = first_row + lane / 4 + i % 2 * 8;
            const bool is_live = row >= live.start && row < live.end;
            blocks[i / 4][i % 4] = is_live ? *(const unsigned*)matrix.at(row, i / 2 * 8 + lane % 4 * 2) : 0;
        }
    }

    __device__ void round(Sums<WIDTH>& sums) {
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++) blocks[i / 4][i % 4] = pair_of<T>(sums[2 * i], sums[2 * i + 1]);
    }
};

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

// Ends a batch of this thread's copies, and waits until at most PENDING batches are unfinished.
__device__ __forceinline__ void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> __device__ __forceinline__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

__device__ __forceinline__ float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}
