# Libri2Mix: the filterbank frames only.
extends: ../base/paper.yaml
model:
  separator: bsrnn
  features: [fbank]
data:
  redraw_cues: [enrollment]
