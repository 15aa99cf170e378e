// Real faults for faulty.py.

extern "C" __global__ void poisoned(int* nowhere) { *nowhere = 1; }

// It ends by itself, so that it frees the GPU whatever becomes of the test.
extern "C" __global__ void hung(int*) {
  const unsigned long long nanoseconds = 20000000000;
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - start < nanoseconds);
}
