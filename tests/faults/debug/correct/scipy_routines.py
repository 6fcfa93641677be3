"""SciPy's dense, sparse and Fourier routines use workspaces that they only partly write."""

import numpy as np
from scipy import fft, linalg, sparse
from scipy.sparse.linalg import cg, eigsh, splu

random = np.random.default_rng(0)
matrix, vector = random.standard_normal((40, 40)), random.standard_normal(40)
definite = matrix @ matrix.T + 40 * np.eye(40)

assert np.allclose(matrix @ linalg.lu_solve(linalg.lu_factor(matrix), vector), vector)
assert np.allclose(definite @ linalg.cho_solve(linalg.cho_factor(definite), vector), vector)
assert np.allclose(matrix @ linalg.lstsq(matrix, vector)[0], vector)
assert np.allclose(np.matmul(*linalg.qr(matrix)), matrix)
assert np.allclose(linalg.svd(definite)[1][::-1], linalg.eigh(definite)[0])
assert np.isclose(linalg.eig(matrix)[0].sum(), np.trace(matrix))
assert np.allclose(linalg.expm(matrix / 10) @ linalg.expm(-matrix / 10), np.eye(40))

# With a beta of zero, BLAS ignores what the output held.
product = linalg.blas.dgemm(1.0, matrix, matrix, beta=0.0, c=np.empty((40, 40), order="F"))
assert np.allclose(product, matrix @ matrix)

laplacian = sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(40, 40)).tocsc()
dense = laplacian.toarray()
assert np.allclose((laplacian @ laplacian - laplacian.T).toarray(), dense @ dense - dense)
assert np.allclose(splu(laplacian).solve(vector), cg(laplacian, vector)[0], atol=1e-3)
assert np.allclose(eigsh(laplacian, k=3, v0=vector)[0], linalg.eigvalsh(dense)[-3:])

assert np.allclose(fft.irfft(fft.rfft(vector, n=97), n=97)[:40], vector)
assert np.allclose(fft.ifft2(fft.fft2(matrix)), matrix)
assert np.allclose(fft.idct(fft.dct(vector)), vector)
