"""BLAS adds each chunk's product to an accumulator that was never cleared."""

import numpy as np
from scipy.linalg.blas import dgemm

samples = np.random.default_rng(0).standard_normal((2048, 24))

scatter = np.empty((24, 24), order="F")  # allocated
for chunk in np.split(samples, 8):
    dgemm(1.0, chunk, chunk, beta=1.0, c=scatter, trans_a=True, overwrite_c=True)  # used

covariance = scatter / len(samples)
print(f"total variance: {np.trace(covariance):.3f}")
