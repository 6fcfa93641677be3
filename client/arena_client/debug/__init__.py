"""Tools that tell whose memory an array is in, and where its NaNs came from."""
