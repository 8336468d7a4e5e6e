"""The SIMD kernels of the race. They take validated arrays and import nothing from the rest of `race`."""
