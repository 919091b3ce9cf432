# The third stage of the bundled `voice`: longer segments, more speeds, and TF-Map beside each patch of the spectrum.
extends: voice.yaml
model:
  injections:
    - {feature: speaker_embedding, site: bottleneck, fusion: film}
    - {feature: speaker_embedding, site: "block.*", fusion: film}
    - {feature: tf_map, site: input}
    - {feature: tf_map, site: detail}
data:
  segment_seconds: 3
  speeds: [0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15]
  colour_probability: 0.2
training:
  max_steps: 6000
  learning_rate: 2.5e-3
  lr_scheduler_kwargs: {num_decay_steps: 5000, decay_type: linear}
