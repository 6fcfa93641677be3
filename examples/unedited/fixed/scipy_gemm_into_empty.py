"""The accumulator starts as zeros."""

import numpy as np
from scipy.linalg.blas import dgemm

samples = np.random.default_rng(0).standard_normal((2048, 24))

scatter = np.zeros((24, 24), order="F")
for chunk in np.split(samples, 8):
    dgemm(1.0, chunk, chunk, beta=1.0, c=scatter, trans_a=True, overwrite_c=True)

covariance = scatter / len(samples)
print(f"total variance: {np.trace(covariance):.3f}")
