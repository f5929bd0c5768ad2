"""The CPU kernels' C source, and the libraries that installing builds from it."""
