"""Random programs on real ranks that are killed and stopped at random. Run with `make soak`."""
