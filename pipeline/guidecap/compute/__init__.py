"""Hardware: devices, precision, threads, distributed runs and optimized kernels."""
