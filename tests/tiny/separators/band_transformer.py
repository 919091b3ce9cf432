SETTINGS = {
    "band_groups": [[2, 16], [2, 96]],
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_blocks": 2,
    "head_dim": 4,
    "context_frames": 3,
}
CAN_BE_CAUSAL = True
