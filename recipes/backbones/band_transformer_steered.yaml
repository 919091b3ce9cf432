# The band-split transformer with a speaker embedding and a direction for any array.
extends: band_transformer.yaml
model:
  features: [speaker_embedding, steered]
