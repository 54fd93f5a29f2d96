"""Micro-benchmarks of our engine against Open MPI, Intel MPI and libucc. `make bench` runs them."""
