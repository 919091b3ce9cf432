# The last stage of the bundled `voice`, for two processes. The network runs twice more, enrolled from its estimates.
extends: voice_continued.yaml
model:
  separator_config: {num_further_passes: 2}
  losses: {snr_20: 1}
data:
  both_targets: false
training:
  max_steps: 1450
  per_device_train_batch_size: 12
  learning_rate: 1.2e-3
  lr_scheduler_kwargs: {num_decay_steps: 1250, decay_type: linear}
  eval_steps: 200
  save_steps: 100
