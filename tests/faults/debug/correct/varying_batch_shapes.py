"""Batches are sorted by length, so each step of an epoch needs more memory than the last."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

embed = nn.Embedding(30, 16, padding_idx=0, device=device)
encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device)
recurrent = nn.LSTM(16, 8, batch_first=True, device=device)
model = nn.ModuleList([embed, encoder, recurrent])
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

losses = []
for longest in range(4, 64, 2):
    lengths = torch.randint(1, longest, (3 + longest % 5,))
    sentences = [torch.randint(1, 30, (length,), device=device) for length in lengths.tolist()]
    ids = pad_sequence(sentences, batch_first=True)
    hidden = encoder(embed(ids), src_key_padding_mask=ids == 0)
    packed = pack_padded_sequence(hidden, lengths, batch_first=True, enforce_sorted=False)
    _, (last, _) = recurrent(packed)
    optimizer.zero_grad()
    loss = (last - 0.5).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0]
