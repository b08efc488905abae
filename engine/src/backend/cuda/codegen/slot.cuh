// Load slots. A slot's buffer has no memory. Addresses in it only name elements, for one of two generated functions:
//   find(address)     gives the true address of an element that is looked up, or null if that is zero
//   compute(address)  gives a pack

template <class T> __device__ const T* unplaced() { return (const T*)256; }

// A `find` in two parts, between which a load can be under way. The table's rows lie a `STRIDE` apart.
template <i64 ROW_STRIDE, class Index, class Row> struct Finder {
    static constexpr i64 STRIDE = ROW_STRIDE;
    Index index;
    Row row;
    template <class T> __device__ const T* operator()(const T* address) const { return row(address, index(address)); }
};
template <i64 STRIDE, class Index, class Row> __device__ Finder<STRIDE, Index, Row> finder(Index index, Row row) { return {index, row}; }

// Stands for `find` where a buffer has memory.
struct Placed {
    template <class T> __device__ const T* operator()(const T* address) const { return address; }
};

// As long as the longest head.
__device__ const uint4 ZEROS[256] = {};

template <class Find, class T> __device__ const T* found_or_zeros(const Find& find, const T* address) {
    const T* found = find(address);
    return found ? found : (const T*)ZEROS;
}
template <class T> __device__ const T* found_or_zeros(Placed, const T* address) { return address; }
