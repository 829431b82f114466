// Read-only views of tilewise's sparse arrays, which kernels take by value. Indices rise within a
// row or a column, and no position stands twice. `a(i, j)` searches, and else gives T{}.
namespace tilewise {

using index_t = long long;

// The first position from `low` on, and before `high`, whose number is not under `wanted`.
__device__ inline index_t lower_bound(const index_t* numbers, index_t low, index_t high,
                                      index_t wanted) {
  while (low < high) {
    const index_t middle = low + (high - low) / 2;
    if (numbers[middle] < wanted) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The position of `wanted` between `low` and `high`, or -1.
__device__ inline index_t find(const index_t* numbers, index_t low, index_t high, index_t wanted) {
  const index_t at = lower_bound(numbers, low, high, wanted);
  return at < high && numbers[at] == wanted ? at : -1;
}

// Row i has the entries indptr[i] to indptr[i + 1], and `indices` holds their columns.
template <class T> struct Csr {
  index_t rows, columns, nnz;
  const index_t *indptr, *indices;
  const T* data;

  __device__ T operator()(index_t i, index_t j) const {
    const index_t at = find(indices, indptr[i], indptr[i + 1], j);
    return at < 0 ? T{} : data[at];
  }
};

// Column j has the entries indptr[j] to indptr[j + 1], and `indices` holds their rows.
template <class T> struct Csc {
  index_t rows, columns, nnz;
  const index_t *indptr, *indices;
  const T* data;

  __device__ T operator()(index_t i, index_t j) const {
    const index_t at = find(indices, indptr[j], indptr[j + 1], i);
    return at < 0 ? T{} : data[at];
  }
};

// Entry p lies at (row[p], column[p]); entries go row by row.
template <class T> struct Coo {
  index_t rows, columns, nnz;
  const index_t *row, *column;
  const T* data;

  __device__ T operator()(index_t i, index_t j) const {
    const index_t first = lower_bound(row, 0, nnz, i);
    const index_t at = find(column, first, lower_bound(row, first, nnz, i + 1), j);
    return at < 0 ? T{} : data[at];
  }
};

// A Csr of row-major blocks. `rows`, `columns` and `nnz` count elements.
template <class T> struct Bsr {
  index_t rows, columns, nnz, block_rows, block_columns;
  const index_t *indptr, *indices;
  const T* data;

  __device__ const T* block(index_t p) const { return data + p * block_rows * block_columns; }

  __device__ T operator()(index_t i, index_t j) const {
    const index_t row = i / block_rows;
    const index_t at = find(indices, indptr[row], indptr[row + 1], j / block_columns);
    return at < 0 ? T{} : block(at)[i % block_rows * block_columns + j % block_columns];
  }
};

template <class T> struct SparseVector {
  index_t size, nnz;
  const index_t* indices;
  const T* data;

  __device__ T operator()(index_t i) const {
    const index_t at = find(indices, 0, nnz, i);
    return at < 0 ? T{} : data[at];
  }
};

}  // namespace tilewise
