# Four microphones: the direction as a gain on hidden features of BSRNN. delta_stft supplies the other channels.
extends: ../base/paper.yaml
model:
  separator: bsrnn
  features: [multiply_emb, delta_stft]
