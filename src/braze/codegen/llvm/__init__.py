"""Lowers tile IR to LLVM IR, in the same way for every machine."""
