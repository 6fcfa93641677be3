"""Arrays start unwritten, and are then filled in each of the usual ways."""

import ctypes
import io

import numpy as np

random = np.random.default_rng(0)
source = random.standard_normal((32, 32))

by_out = np.empty_like(source)
np.matmul(source, np.eye(32), out=by_out)

by_copy = np.empty_like(source)
np.copyto(by_copy, source)

by_index = np.empty_like(source)
order = random.permutation(32)
by_index[order] = source[order]

by_mask = np.empty_like(source)
by_mask[source > 0] = source[source > 0]
by_mask[source <= 0] = source[source <= 0]

by_where = np.empty_like(source)
np.abs(source, out=by_where, where=source > 0)
np.positive(source, out=by_where, where=source <= 0)

by_file = np.empty_like(source)
io.BytesIO(source.tobytes()).readinto(by_file)

by_pointer = np.empty_like(source)
ctypes.memmove(by_pointer.ctypes.data, source.ctypes.data, source.nbytes)

for filled in (by_out, by_copy, by_index, by_mask, by_where, by_file, by_pointer):
    assert np.allclose(filled, source)

inverse = np.empty(32, np.intp)
inverse[order] = np.arange(32)
assert np.array_equal(source[order][inverse], source)

noise = np.empty(1000, np.float32)
random.random(dtype=np.float32, out=noise)
assert 0.4 < noise.mean() < 0.6
