"""An executable as plain data: its thunks, its kernels, and the format in which it is saved."""
