"""Robots' simulators.

A worker's `pool` has a process for each `Simulation`, which plays episodes in a `Simulator`. These
processes may be of another Python, so what they import needs only Python 3.9 and NumPy.
"""
