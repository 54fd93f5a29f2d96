"""`make prove-gpu`: checks a wheel on a machine with a GPU, and writes one report."""
