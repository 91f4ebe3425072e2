"""Matrix products through cuBLASLt."""
