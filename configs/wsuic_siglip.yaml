# The best recipe overall. It needs no labels, because SigLIP was pretrained on image-text pairs.
inherits: wsuic
encoder: {name: google/siglip-base-patch16-224}
pairs_from: matching
use_self_training: false
matching: {by: similarity, sampled: false, sentences_per_image: 32, weight_temperature: 0.015, temperature: 0.01, hub_correction: 1}
captioner: {emb_dim: 256, mem_dim: 256, keep_prob: 0.8, feature_keep_prob: 0.8}
im_caption: {batch_size: 64, captions_per_image: 2, max_steps: 1000, lr: 0.006, warmup_steps: 20, weight_decay: 0.3, label_smoothing: 0.1, save_checkpoint_steps: 500}
im_caption_full:
  w_adv: 0
  w_mse: 0
  w_sentence: 0
  w_obj: 0.5
  uno_penalty: 0.1
  w_cider: 5
  batch_size: 32
  sample_temperature: 0.5
  max_steps: 2000
  gen_lr: 0.001
  average_decay: 0.99
  save_checkpoint_steps: 1000
