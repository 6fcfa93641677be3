"""The column numbers are converted to start at zero."""

import numpy as np
from scipy.sparse import csr_array

PAGES = 200

# A Fortran program exported three links for each page, with pages numbered from one.
links = (np.arange(PAGES)[:, None] + [1, 7, 31]) % PAGES + 1
columns = links.ravel() - 1
row_starts = np.arange(0, links.size + 1, 3)
graph = csr_array((np.ones(links.size), columns, row_starts), shape=(PAGES, PAGES))

visits = np.random.default_rng(0).random(PAGES)
linked_visits = graph @ visits
print("pages with popular links:", np.count_nonzero(linked_visits > 2))
