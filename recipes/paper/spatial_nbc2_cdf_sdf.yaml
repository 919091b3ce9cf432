# Four microphones: the two directional features only, on NBC2.
extends: ../base/paper.yaml
model:
  separator: nbc2
  features: [cdf, sdf]
