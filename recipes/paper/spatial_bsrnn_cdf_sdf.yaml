# Four microphones: the two directional features only, on BSRNN.
extends: ../base/paper.yaml
model:
  separator: bsrnn
  features: [cdf, sdf]
