# Libri2Mix: TF-Map only.
extends: ../base/paper.yaml
model:
  separator: bsrnn
  features: [tf_map]
data:
  redraw_cues: [enrollment]
