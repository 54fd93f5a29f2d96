"""The parts of the report. Each is a program that runs in a process group of its own."""
