# Libri2Mix: the speaker embedding only.
extends: ../base/enrolled.yaml
model:
  separator: bsrnn
  features: [speaker_embedding]
