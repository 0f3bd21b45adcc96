"""The layers with state in NumPy's float64, over several calls from a state of zeros."""

import numpy as np


def lstm(frames, w, cell_clip=np.inf, projection_clip=np.inf):
    """`frames` has shape `(calls, batch, time, inputs)`, and `w` has the weights by role."""

    def gate(name, x, hidden, cell):
        total = x @ w[f"{name}_weights"].T + hidden @ w[f"{name}_recurrent"].T
        total += cell * w.get(f"{name}_peephole", 0)
        if f"{name}_norm" in w:
            centred = total - total.mean(-1, keepdims=True)
            total = centred / centred.std(-1, keepdims=True) * w[f"{name}_norm"]
        total += w[f"{name}_bias"]
        return np.tanh(total) if name == "cell" else 1 / (1 + np.exp(-total))

    calls, batch, time, _ = frames.shape
    cell, hidden = (np.zeros((batch, size)) for size in w["cell_recurrent"].shape)
    outputs = np.zeros((calls, batch, time, hidden.shape[1]))
    for call, t in np.ndindex(calls, time):
        x = frames[call, :, t]
        forget = gate("forget", x, hidden, cell)
        admit = gate("input", x, hidden, cell) if "input_weights" in w else 1 - forget
        cell = (forget * cell + admit * gate("cell", x, hidden, cell)).clip(-cell_clip, cell_clip)
        hidden = gate("output", x, hidden, cell) * np.tanh(cell)
        if "projection" in w:
            hidden = hidden @ w["projection"].T + w.get("projection_bias", 0)
            hidden = hidden.clip(-projection_clip, projection_clip)
        outputs[call, :, t] = hidden
    return outputs


def svdf(frames, w, memory_range=(-np.inf, np.inf), output_range=(0, np.inf)):
    """`frames` has shape `(calls, batch, inputs)`."""
    steps = w["time_weights"].shape[1]
    features = np.pad(
        (frames @ w["weights"].T).clip(*memory_range), [(steps - 1, 0), (0, 0), (0, 0)]
    )
    sums = sum(features[i : i + len(frames)] * w["time_weights"][:, i] for i in range(steps))
    sums = sums.reshape(*frames.shape[:2], len(w["bias"]), -1).sum(-1)
    return (sums + w["bias"]).clip(*output_range)
