"""Reads a program for several devices as the part that each of them runs.

Shardy propagates the user's shardings to every value. Each operation is then read on shards, after the collectives that
bring its operands into layouts that suit it. An operation that nothing here knows gets its operands whole, so a gap
costs time and never gives a wrong result.
"""
