"""Rewrites scans, sorts and sorted scatters into operations on tiles of rows."""
