// What a foreign kernel gets for each operand and each result. `docs/kernels.md` describes it for users.

// Reads and writes one element. Half floats are `float`s outside memory.
template <class T> struct Reference {
    typedef decltype(widen(T{})) Value;
    T* address;

    __device__ operator Value() const { return widen(*address); }
    __device__ void operator=(Value value) const { *address = narrow<T>(value); }
    __device__ void operator=(const Reference& other) const { *address = *other.address; }
};

template <class T> __device__ auto element(const T* address) { return widen(*address); }
template <class T> __device__ Reference<T> element(T* address) { return {address}; }

template <class T, int N> struct Shard {
    T* data;
    i64 size[N + !N], stride[N + !N], start[N + !N];

    template <class... Index> __device__ auto operator()(Index... index) const {
        static_assert(sizeof...(index) == N, "a shard takes one index for each of its dimensions");
        int dim = 0;
        i64 offset = 0;
        ((offset += index * stride[dim++]), ...);
        return element(data + offset);
    }
};
