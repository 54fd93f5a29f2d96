"""Real frameworks on Gloo and under the switch. `make test-frameworks` installs and runs them."""
