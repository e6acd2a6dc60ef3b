"""The tests that need a kernel of their own, and the choice of the other tests that run on one: `make test-kernels`."""
