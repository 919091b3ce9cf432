# The first stage of the bundled `voice`: smaller batches, with no rooms and no single-speaker mixtures.
extends: voice.yaml
data:
  same_corpus_probability: 0.8
  partial_overlap_probability: 0.1
  third_talker_probability: 0.03
  solo_probability: 0
  noise_probability: 0.15
  reverb_probability: 0
  enrollment_reverb_probability: 0
  colour_probability: 0.2
  telephone_probability: 0.03
training:
  max_steps: 1900
  per_device_train_batch_size: 16
  weight_decay: 0.02
  lr_scheduler_kwargs: {num_decay_steps: 400, decay_type: linear}
