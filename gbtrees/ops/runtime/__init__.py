"""What kernels run on: the compiler and its cache, vectors and threads."""
