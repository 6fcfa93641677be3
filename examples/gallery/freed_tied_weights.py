"""The encoder frees its weights when it is done, and the decoder shares them."""

import numpy as np

import arena_client as ac


class Encoder:
    def __init__(self, arena):
        self.table = arena.from_array(np.eye(4))  # allocated

    def unload(self):
        self.table.free()  # reclaimed


with ac.connect() as arena:
    encoder = Encoder(arena)
    decoder_table = encoder.table
    hidden = encoder.table.read()[2]
    encoder.unload()
    print((decoder_table.read() @ hidden).argmax())  # used
