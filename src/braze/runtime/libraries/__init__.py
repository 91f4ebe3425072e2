"""The descriptors of library calls, which say what to compute and leave the method to each device."""
