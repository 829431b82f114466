// Adds noise that depends on the position alone, uniform up to an amplitude.

extern "C" __global__ void shake(REAL* values, long long count, double amplitude) {
  const long long threads = (long long)gridDim.x * blockDim.x;
  for (long long n = (long long)blockIdx.x * blockDim.x + threadIdx.x; n < count; n += threads) {
    unsigned long long bits = n + 1;
    for (int round = 0; round < 3; round++) {
      bits *= 0x9e3779b97f4a7c15ull;  // 2⁶⁴ over the golden ratio
      bits ^= bits >> 31;
    }
    values[n] += REAL(amplitude * 0x1p-63 * (long long)bits);
  }
}
