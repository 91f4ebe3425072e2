"""The CUDA driver's objects: the GPU, its context and stream, loaded modules, and transfers."""
