"""The broker's protocol: generated stubs, and the addresses and limits that both ends share."""
