# Pre-trains DAE-TSE's keyword encoder on single-speaker rows with `text`. Its authors used 860 hours of LibriSpeech.
# With less, use a pretrained speech encoder: --pretrained.speech_encoder openai/whisper-tiny
# Give the result to paper/keywords.yaml as --pretrained.text.
task: keywords
data:
  keyword_words: [2, 6]
  interferer_db: [-10, 10]
training:
  num_train_epochs: 150
  per_device_train_batch_size: 16
  gradient_accumulation_steps: 4
  learning_rate: 1e-3
  warmup_steps: 0.07
  save_strategy: epoch
  save_total_limit: 2
  dataloader_num_workers: 4
