# Four microphones: the direction as an initial state of BSRNN. delta_stft supplies the other channels.
extends: ../base/paper.yaml
model:
  separator: bsrnn
  features: [init_state_emb, delta_stft]
