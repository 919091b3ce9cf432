# Libri2Mix: USEF only.
extends: ../base/paper.yaml
model:
  separator: bsrnn
  features: [usef]
data:
  redraw_cues: [enrollment]
