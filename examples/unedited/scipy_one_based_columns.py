"""A CSR matrix gets column numbers that start at one, so its product reads past the vector."""

import numpy as np
from scipy.sparse import csr_array

PAGES = 200

# A Fortran program exported three links for each page, with pages numbered from one.
links = (np.arange(PAGES)[:, None] + [1, 7, 31]) % PAGES + 1
columns = links.ravel()
row_starts = np.arange(0, links.size + 1, 3)
graph = csr_array((np.ones(links.size), columns, row_starts), shape=(PAGES, PAGES))

visits = np.random.default_rng(0).random(PAGES)  # allocated
linked_visits = graph @ visits  # used
print("pages with popular links:", np.count_nonzero(linked_visits > 2))
