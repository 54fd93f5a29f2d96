"""The race of our engine against Open MPI, Intel MPI and libucc. `make bench` runs it."""
