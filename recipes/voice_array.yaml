# The bundled `voice-array` model. Its card, model_cards/voice-array.md, has the command and the data.
extends: voice_continued.yaml
pretrained: {similar: voice}
model:
  separator_config: {num_beamforming_passes: 2}
  features: [speaker_embedding, tf_map, cdf, sdf]
  injections:
    - {feature: speaker_embedding, site: bottleneck, fusion: film}
    - {feature: speaker_embedding, site: "block.*", fusion: film}
    - {feature: tf_map, site: input}
    - {feature: tf_map, site: detail}
    - {feature: cdf, site: detail}
    - {feature: sdf, site: detail}
data:
  room: {}
  reverb_probability: 1
  enrollment_reverb_probability: 0.15
  telephone_probability: 0
  solo_probability: 0.04
  noise_probability: 0.4
  overlap_ratio: [0.5, 1]
  interferer_db: [-8, 8]
  cue_dropout: 0.25
training:
  max_steps: 3000
  per_device_train_batch_size: 12
  lr_scheduler_kwargs: {num_decay_steps: 2400, decay_type: linear}
