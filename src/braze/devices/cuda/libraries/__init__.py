"""Plans and runs calls of cuBLASLt, cuDNN, cuFFT and cuSOLVER."""
