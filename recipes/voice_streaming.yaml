# The first stage of the bundled `voice-streaming`. Its card, model_cards/voice-streaming.md, has the commands and data.
extends: voice_continued.yaml
pretrained: {similar: voice}
model:
  separator_config: {n_fft: 512, num_blocks: 10, causal: true}
training:
  max_steps: 2400
  per_device_train_batch_size: 24
  lr_scheduler_kwargs: {num_decay_steps: 2000, decay_type: linear}
