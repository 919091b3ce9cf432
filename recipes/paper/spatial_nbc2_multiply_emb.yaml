# Four microphones: the direction as a gain on hidden features of NBC2. delta_stft supplies the other channels.
extends: ../base/paper.yaml
model:
  separator: nbc2
  features: [multiply_emb, delta_stft]
