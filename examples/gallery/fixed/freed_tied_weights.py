"""The decoder pins the weights, so the free waits for it."""

import numpy as np

import arena_client as ac


class Encoder:
    def __init__(self, arena):
        self.table = arena.from_array(np.eye(4))

    def unload(self):
        self.table.free()


with ac.connect() as arena:
    encoder = Encoder(arena)
    decoder_table = encoder.table
    decoder_table.pin()
    hidden = encoder.table.read()[2]
    encoder.unload()
    print((decoder_table.read() @ hidden).argmax())
    decoder_table.unpin()
