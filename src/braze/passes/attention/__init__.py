"""Runs the attention that a program asks for by name: in cuDNN, or as products and a softmax."""
