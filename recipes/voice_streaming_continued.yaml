# The last stage of the bundled `voice-streaming`, for two processes: a sine window, and each frame is revised once.
extends: voice_streaming.yaml
pretrained: {similar: voice-streaming}
model:
  separator_config: {window_shape: sine, revises_frames: true}
  losses: {snr_20: 1}
data:
  both_targets: false
  enrollment_seconds: 5
  speeds: [0.9, 0.95, 1.0, 1.05, 1.1]
training:
  max_steps: 2400
  learning_rate: 2.2e-3
  lr_scheduler_kwargs: {num_decay_steps: 2100, decay_type: linear}
  eval_steps: 400
  save_steps: 100
