# The band-split transformer with a speaker embedding.
extends: ../base/enrolled.yaml
model:
  separator: band_transformer
  features: [speaker_embedding]
