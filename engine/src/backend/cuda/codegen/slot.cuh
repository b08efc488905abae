// Load slots. A slot's buffer has no memory. Addresses in it only name elements, for one of these generated functions:
//   find(address)     gives the true address of an element that is looked up, or null if that is zero
//   compute(address)  gives a pack
//   list(address)     gives the `Listed` of the lines from there on, and `locate(index)` a row of the table, or -1 for zeros

template <class T> __device__ const T* unplaced() { return (const T*)256; }

// Where the index of a line is stored, and where that line would start in the table's first row.
template <class T> struct Listed {
    const i64* indices;
    const T* table;
};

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
