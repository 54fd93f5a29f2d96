"""`make bench-pipeline`: Megatron's interleaved schedule on the fake device."""
