# Libri2Mix: the contextual embedding only.
extends: ../base/enrolled.yaml
model:
  separator: bsrnn
  features: [contextual]
