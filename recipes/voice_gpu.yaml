# A larger `voice` for one GPU with 16 CPU cores. It adds work where weights are shared across frequency, so that the
# model still fits in 10 MB as float16. It has not run on a GPU.
extends: voice_passes.yaml
pretrained: {similar: voice}
model:
  separator_config: {patch_size: 48, num_refinement_layers: 6}
data:
  segment_seconds: 4
  enrollment_seconds: 4
  samples_per_epoch: 9600000
  partial_overlap_probability: 0.1
  third_talker_probability: 0.05
  noise_probability: 0.2
  reverb_probability: 0.15
  enrollment_reverb_probability: 0.15
  colour_probability: 0.3
  telephone_probability: 0.04
training:
  max_steps: 20000
  per_device_train_batch_size: 96
  learning_rate: 2.5e-3
  dataloader_num_workers: 14
  lr_scheduler_kwargs: {num_decay_steps: 16000, decay_type: linear}
  warmup_steps: 200
  eval_steps: 2000
  save_steps: 1000
