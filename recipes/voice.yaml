# The second stage of the bundled `voice`. Its card, model_cards/voice.md, has the commands and the data.
model:
  separator: fullband
  separator_config: {n_fft: 640}
  features: [speaker_embedding, tf_map]
  cue_configs:
    speaker:
      backbone: tdnn
      backbone_width: 256
      embedding_size: 128
      freeze_backbone: true
      tf_map_exponent: 0.5
      tf_map_sharpness: 20
  injections:
    - {feature: speaker_embedding, site: bottleneck, fusion: film}
    - {feature: speaker_embedding, site: "block.*", fusion: film}
  losses: {snr: 1}
data:
  segment_seconds: 2
  enrollment_seconds: 3
  samples_per_epoch: 960000
  speeds: [0.88, 0.94, 1.0, 1.06, 1.12]
  same_corpus_probability: 0.6
  partial_overlap_probability: 0.05
  third_talker_probability: 0.02
  solo_probability: 0.06
  noise_probability: 0.1
  reverb_probability: 0.08
  enrollment_reverb_probability: 0.05
  colour_probability: 0.15
  telephone_probability: 0.02
training:
  max_steps: 6000
  per_device_train_batch_size: 32
  bf16: true
  muon: true
  learning_rate: 3e-3
  adam_beta2: 0.98
  weight_decay: 0.05
  lr_scheduler_type: warmup_stable_decay
  lr_scheduler_kwargs: {num_decay_steps: 4000, decay_type: linear}
  warmup_steps: 30
  logging_steps: 100
  eval_strategy: steps
  eval_steps: 500
  save_steps: 250
  save_total_limit: 2
