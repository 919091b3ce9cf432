{
  "model": {
    "separator": "fullband",
    "features": [
      "speaker_embedding",
      "tf_map"
    ],
    "separator_config": {
      "n_fft": 64,
      "hop_length": 16,
      "hidden_size": 8,
      "num_blocks": 1,
      "num_patches": 4,
      "patch_size": 4,
      "num_refinement_layers": 1
    },
    "cue_configs": {
      "speaker": {
        "backbone_width": 8,
        "mel_bins": 16,
        "embedding_size": 4,
        "ecapa_pooled_width": 8,
        "usef_key_size": 64,
        "backbone": "tdnn",
        "tf_map_exponent": 0.5,
        "tf_map_sharpness": 20
      }
    }
  },
  "data": {
    "segment_seconds": 0.3,
    "enrollment_seconds": 0.3
  },
  "training": {
    "max_steps": 4,
    "save_steps": 2,
    "per_device_train_batch_size": 2,
    "muon": true,
    "report_to": "none",
    "disable_tqdm": true
  }
}
