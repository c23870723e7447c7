"""Times work on a real device: a model for `bench`, and large kernels for `gpus --measure`."""
