"""The header view is taken again after each resize."""

import numpy as np


class EventLog:
    """A growing array of timestamps whose first element is their count."""

    def __init__(self):
        self.data = np.zeros(64, np.int64)
        self.header = self.data[:1]
        self.count = 0

    def append(self, timestamp):
        self.count += 1
        if self.count == len(self.data):
            self.data.resize(4 * len(self.data), refcheck=False)
            self.header = self.data[:1]
        self.data[self.count] = timestamp
        self.header[0] = self.count


log = EventLog()
for timestamp in np.random.default_rng(0).poisson(20, size=200).cumsum():
    log.append(timestamp)
print("events in the header:", log.data[0])
