"""The CPU: NumPy arrays, and Numba code that is vectorised by hand and run by a team of threads.

Neither BLAS nor torch's thread pool is used, so their settings change no result.
"""
