"""Convolutions and fused attention through cuDNN."""
